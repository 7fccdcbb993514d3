//! Checks a user's module's gradients against finite differences, since stock Candle cuts or
//! mis-scales some with no error.
//!
//! The objective is a random projection of the outputs. Each tensor is moved along random directions,
//! by two step sizes: their disagreement measures rounding and ReLUs' kinks, and only an error well
//! beyond it counts. The check is in f64 where the module and the budget allow, which is ten times finer.

use candle_core::{DType, Device, Tensor};

use super::bench::{Bench, Draw};
use super::cost::CostModel;
use super::module::Instance;
use super::probe::{CHECKED_ROWS, attempt};
use super::products;
use crate::autograd::Role;
use crate::random::Key;
use crate::{Bytes, Error, Result};

/// Directions that must agree to pass a tensor, and that must disagree to fail it.
const AGREEMENTS: u64 = 3;
const DISAGREEMENTS: u64 = 4;

const CUT: &str = "In Candle, LayerNorm, RmsNorm, softmax_last_dim and rope pass no gradient back: \
                   use ops::layer_norm_slow, ops::rms_norm_slow, ops::softmax and rope_slow";
const POOLING: &str =
    "Candle's max_pool2d and avg_pool2d mis-scale theirs: use Context::max_pool or Context::mean_pool";
const OFF: &str = "If this is meant, as with detach, use TrainerBuilder::audit(false)";

/// A tensor whose gradient is checked, by its place.
#[derive(Clone, Copy)]
enum Subject {
    Weight(usize),
    Input(usize),
}

/// How finely a type lets the check see.
struct Resolution {
    /// As a share of a tensor's typical element.
    step: f64,
    /// The error allowed, as a share of the gradient's norm.
    tolerance: f64,
    /// The objective's rounding error, as a share of the outputs' norm.
    rounding: f64,
}

const F32: Resolution = Resolution { step: 2e-3, tolerance: 0.1, rounding: 2e-6 };
const F64: Resolution = Resolution { step: 1e-5, tolerance: 0.01, rounding: 1e-12 };

struct Audit<'a> {
    bench: Bench<'a>,
    inputs: Vec<Tensor>,
    training: bool,
    /// What each float output is projected on.
    seeds: Vec<Option<Tensor>>,
    output_norm: f64,
    resolution: Resolution,
}

fn signs(key: Key, like: &Tensor) -> Result<Tensor> {
    let signs =
        (0..like.elem_count() as u64).map(|index| if key.bits(index) >> 63 == 0 { 1f32 } else { -1.0 });
    Ok(Tensor::from_iter(signs, &Device::Cpu)?.reshape(like.shape())?.to_dtype(like.dtype())?)
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    let products = (a.detach() * b.detach())?.flatten_all()?;
    Ok(match products.dtype() {
        DType::F64 => products.to_vec1::<f64>()?.iter().sum(),
        _ => products.to_dtype(DType::F32)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum(),
    })
}

impl<'a> Audit<'a> {
    fn new(instance: &'a Instance, model: &CostModel, dtype: DType, room: Bytes) -> Result<Self> {
        let bench = Bench::new(instance, &model.family, dtype, room)?;
        // With only two rows, batch norm's output is ±1 whatever its input.
        let inputs = bench.inputs(model.family.rows.min(CHECKED_ROWS), Draw::USUAL)?;
        // A module with dropout can be checked only without it.
        let training = !model.unrepeatable;
        let mut seeds = Vec::new();
        let mut squares = 0.0;
        for (index, output) in (0..).zip(&bench.outputs(&inputs, training)?) {
            let is_float = output.dtype().is_float();
            seeds.push(is_float.then(|| signs(Key::new(index).named("seed"), output)).transpose()?);
            squares += if is_float { dot(output, output)? } else { 0.0 };
        }
        let resolution = if dtype == DType::F64 { F64 } else { F32 };
        Ok(Self { bench, inputs, training, seeds, output_norm: squares.sqrt(), resolution })
    }

    fn tensor(&mut self, subject: Subject) -> &mut Tensor {
        match subject {
            Subject::Weight(place) => &mut self.bench.weights[place],
            Subject::Input(place) => &mut self.inputs[place],
        }
    }

    /// Candle's gradient for each subject, and no graph.
    fn gradients(&self, subjects: &[(Subject, String)]) -> Result<Vec<Option<Tensor>>> {
        let (pass, _) = self.bench.run(&self.inputs, self.training, self.bench.family.full.gradients())?;
        let (gradients, _) = pass.backward(self.bench.instance.name(), &self.seeds, self.bench.limits)?;
        let leaf = |subject: Subject| match subject {
            Subject::Weight(place) => &self.bench.weights[place],
            Subject::Input(place) => &pass.inputs[place],
        };
        Ok(subjects.iter().map(|(subject, _)| gradients.get(leaf(*subject)).map(Tensor::detach)).collect())
    }

    fn objective(&mut self, subject: Subject, value: Tensor) -> Result<f64> {
        *self.tensor(subject) = value;
        let outputs = self.bench.outputs(&self.inputs, self.training)?;
        outputs.iter().zip(&self.seeds).filter_map(|(y, seed)| Some(dot(y, seed.as_ref()?))).sum()
    }

    /// The objective's central difference.
    fn slope(&mut self, subject: Subject, centre: &Tensor, direction: &Tensor, step: f64) -> Result<f64> {
        let up = self.objective(subject, (centre + (direction * step)?)?)?;
        let down = self.objective(subject, (centre - (direction * step)?)?)?;
        Ok((up - down) / (2.0 * step))
    }

    /// Candle's derivative and the true one, along a direction in which they differ, if they keep differing.
    fn mismatch(&mut self, subject: Subject, gradient: Option<&Tensor>) -> Result<Option<[f64; 2]>> {
        let centre = self.tensor(subject).detach();
        let step = self.resolution.step * (dot(&centre, &centre)? / centre.elem_count() as f64).sqrt();
        let norm = gradient.map_or(Ok(0.0), |gradient| dot(gradient, gradient))?.sqrt();
        let mut agreed = 0;
        let mut disagreed = 0;
        let mut example = [0.0; 2];
        while agreed < AGREEMENTS && disagreed < DISAGREEMENTS {
            let direction = signs(Key::new(agreed + disagreed).named("direction"), &centre)?;
            let claimed = gradient.map_or(Ok(0.0), |gradient| dot(gradient, &direction))?;
            let coarse = self.slope(subject, &centre, &direction, step)?;
            let fine = self.slope(subject, &centre, &direction, step / 3.0)?;
            let allowed = 4.0 * (coarse - fine).abs()
                + self.resolution.tolerance * norm.max(fine.abs())
                + 3.0 * self.resolution.rounding * self.output_norm / step;
            // Where seeded inputs make the module give NaN, this is false: nothing can be said.
            if (fine - claimed).abs() > allowed {
                disagreed += 1;
                example = [claimed, fine];
            } else {
                agreed += 1;
            }
        }
        *self.tensor(subject) = centre;
        Ok((disagreed == DISAGREEMENTS).then_some(example))
    }
}

/// Takes no more than `room`.
pub(super) fn run(instance: &Instance, model: &CostModel, room: Bytes) -> Result<()> {
    let mut subjects = Vec::new();
    for (place, parameter) in instance.with_role(Role::Trained) {
        subjects.push((Subject::Weight(place), format!("`{}`", instance.parameters[parameter].name)));
    }
    for (place, _) in model.family.full.inputs.iter().enumerate().filter(|(_, input)| input.has_gradient) {
        subjects.push((Subject::Input(place), format!("input {place} of `{}`", instance.name())));
    }
    if subjects.is_empty() {
        return Ok(());
    }

    let start = |dtype| {
        let audit = Audit::new(instance, model, dtype, room)?;
        audit.gradients(&subjects).map(|gradients| (audit, gradients))
    };
    let widening = 8 / model.family.full.dtype.size_in_bytes() as u64;
    let has_room = Bytes::new((widening + 1) * model.probed) <= room;
    let wide = if has_room { attempt(|| start(DType::F64).map(Some))? } else { None };
    let (mut audit, gradients) = wide.map_or_else(|| start(DType::F32), Ok)?;
    let random = model.unrepeatable && audit.bench.varies(&audit.inputs, false)?;

    for ((subject, name), gradient) in subjects.into_iter().zip(gradients) {
        let mismatch = if random { None } else { audit.mismatch(subject, gradient.as_ref())? };
        let finding = match (gradient, mismatch, subject) {
            (None, Some(_), _) => format!("{name} affects the output but gets no gradient. {CUT}"),
            (None, None, Subject::Weight(_)) => {
                format!("{name} gets no gradient. If it is unused, freeze it. {CUT}")
            }
            (Some(_), Some([claimed, actual]), _) => format!(
                "the gradient of {name} is wrong: along one direction it is {claimed:.3e}, \
                 but a finite difference gives {actual:.3e}. {POOLING}. {CUT}. {}",
                products::ADVICE
            ),
            _ => continue,
        };
        return Err(Error::Model(format!("the gradient audit failed: {finding}. {OFF}")));
    }
    Ok(())
}
