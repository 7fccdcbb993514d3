//! Finite differences of a random projection of a module's outputs, along random directions.

use candle_core::{DType, Tensor};

use super::elements::{Direction, norm};
use super::inputs;
use crate::layers::foreign::bench::Bench;
use crate::layers::foreign::cost::CostModel;
use crate::layers::foreign::module::Instance;
use crate::layers::foreign::pass::ModulePass;
use crate::layers::foreign::probe::{CHECKED_ROWS, attempt};
use crate::random::Key;
use crate::{Bytes, Result};

/// Directions that must agree to pass a tensor, and that must disagree to fail it.
const AGREEMENTS: u64 = 3;
const DISAGREEMENTS: u64 = 4;

/// How finely a type lets the check see.
struct Resolution {
    /// As a share of a tensor's typical element.
    step: f64,
    /// The error allowed, as a share of the gradient's norm.
    tolerance: f64,
    /// The most that rounding moves the objective, as a share of the outputs' norm.
    rounding: f64,
}

const F32: Resolution = Resolution { step: 2e-3, tolerance: 0.1, rounding: 6e-6 };
const F64: Resolution = Resolution { step: 1e-5, tolerance: 0.01, rounding: 3e-12 };

/// A tensor whose gradient is checked.
pub(super) struct Subject {
    /// Among the weights and then the inputs.
    pub place: usize,
    pub is_weight: bool,
    pub gradient: Option<Tensor>,
    gradient_norm: f64,
    /// The root mean square of its elements.
    scale: f64,
}

impl Subject {
    fn direction(&self, round: u64) -> Direction {
        Direction(Key::new(round).named("direction").child(self.place as u64))
    }

    /// The objective's slope in this round's direction, by the gradient.
    fn claimed(&self, round: u64) -> Result<f64> {
        self.gradient.as_ref().map_or(Ok(0.0), |gradient| self.direction(round).dot(gradient))
    }
}

/// What an output is projected on.
fn projection(output: usize) -> Direction {
    Direction(Key::new(output as u64).named("seed"))
}

pub(super) struct Audit<'a> {
    pub bench: Bench<'a>,
    inputs: Vec<Tensor>,
    training: bool,
    /// The objective where nothing is moved.
    centre: f64,
    output_norm: f64,
    resolution: Resolution,
}

impl<'a> Audit<'a> {
    /// With every tensor that should have a gradient.
    pub(super) fn new(
        instance: &'a Instance,
        model: &CostModel,
        dtype: DType,
        room: Bytes,
    ) -> Result<(Self, Vec<Subject>)> {
        let bench = Bench::new(instance, &model.family, dtype, room)?;
        // A module with Candle's dropout can be checked only without it.
        let training = !model.unrepeatable;
        // With only two rows, batch norm's output is ±1 whatever its input.
        let inputs = inputs::varied(&bench, model.family.rows.min(CHECKED_ROWS), training)?;
        let resolution = if dtype == DType::F64 { F64 } else { F32 };
        let mut audit = Self { bench, inputs, training, centre: 0.0, output_norm: 0.0, resolution };

        let pass = audit.record()?;
        let mut seeds = vec![None; pass.outputs.len()];
        for (index, output) in pass.outputs.iter().enumerate().filter(|(_, y)| y.dtype().is_float()) {
            seeds[index] = Some(projection(index).moved(&output.zeros_like()?, 1.0)?);
            audit.centre += projection(index).dot(output)?;
            audit.output_norm = audit.output_norm.hypot(norm(output)?);
        }
        let gradients = audit.bench.backward(&pass, &seeds)?.0;
        drop(pass);

        let tracked = model.family.full.gradients();
        let tensors = audit.bench.weights.iter().chain(&audit.inputs);
        let mut subjects = Vec::new();
        for (place, (tensor, gradient)) in tensors.zip(gradients).enumerate().filter(|one| tracked[one.0]) {
            subjects.push(Subject {
                place,
                is_weight: place < audit.bench.weights.len(),
                gradient_norm: gradient.as_ref().map_or(Ok(0.0), norm)?,
                gradient,
                scale: norm(tensor)? / (tensor.elem_count() as f64).sqrt(),
            });
        }
        Ok((audit, subjects))
    }

    /// A forward that a backward can follow.
    pub(super) fn record(&self) -> Result<ModulePass> {
        Ok(self.bench.run(&self.inputs, self.training, self.bench.family.full.gradients())?.0)
    }

    /// Whether the module is random even when it is not training.
    pub(super) fn varies(&self) -> Result<bool> {
        self.bench.varies(&self.inputs, false)
    }

    /// Whether the outputs are sure to stay as they are whatever this weight is. A slope of zero does not show that,
    /// as where a softmax is saturated, but a NaN spreads from wherever it is read.
    pub(super) fn ignores(&self, weight: &Subject) -> Result<bool> {
        let poisoned = attempt(|| self.objective(std::slice::from_ref(weight), 0, |_| f64::NAN).map(Some))?;
        Ok(poisoned.is_some_and(|objective| (objective - self.centre).abs() <= self.noise()))
    }

    fn noise(&self) -> f64 {
        self.resolution.rounding * self.output_norm
    }

    /// With each of `subjects` moved by its `step` in this round's direction.
    fn objective(&self, subjects: &[Subject], round: u64, step: impl Fn(&Subject) -> f64) -> Result<f64> {
        let mut weights = [&self.bench.weights[..], &self.inputs].concat();
        for subject in subjects {
            weights[subject.place] =
                subject.direction(round).moved(&weights[subject.place], step(subject))?;
        }
        let inputs = weights.split_off(self.bench.weights.len());
        let outputs = self.bench.outputs_with(weights, &inputs, self.training)?;
        let floats = outputs.iter().enumerate().filter(|(_, output)| output.dtype().is_float());
        floats.map(|(index, output)| projection(index).dot(output)).sum()
    }

    /// The objective a `step` forward and a `step` back.
    fn around(&self, subjects: &[Subject], round: u64, step: &dyn Fn(&Subject) -> f64) -> Result<[f64; 2]> {
        Ok([self.objective(subjects, round, step)?, self.objective(subjects, round, |one| -step(one))?])
    }

    /// Takes f32's resolution if the module, though given f64, does some of its work in f32.
    pub(super) fn allow_for_narrow_steps(&mut self, subjects: &[Subject]) -> Result<()> {
        if self.resolution.step < F32.step {
            // Over so short a step only rounding can bend the objective.
            let [up, down] = self.around(subjects, 0, &|subject| 1e-8 * subject.scale)?;
            if (up + down - 2.0 * self.centre).abs() > self.noise() {
                self.resolution = F32;
            }
        }
        Ok(())
    }

    /// Whether the gradients of all `subjects` are right. A no may also come of a kink, or of errors that add up.
    ///
    /// Each is moved just so far that an error at its tolerance would stand out of the rounding. So a large
    /// gradient cannot hide the error of a small one.
    pub(super) fn agree(&self, subjects: &[Subject], tick: &mut dyn FnMut()) -> Result<bool> {
        let Resolution { step: longest, tolerance, .. } = self.resolution;
        let noise = self.noise();
        let step = |one: &Subject| noise / (tolerance * one.gradient_norm + noise / (longest * one.scale));
        for round in 0..AGREEMENTS {
            tick();
            let claimed: f64 =
                subjects.iter().map(|one| Ok(one.claimed(round)? * step(one))).sum::<Result<_>>()?;
            let [up, down] = self.around(subjects, round, &step)?;
            // Where seeded inputs make the module give NaN, nothing can be said, however it is moved.
            let agrees = ((up - down) / 2.0 - claimed).abs() <= noise || noise.is_nan();
            if !agrees {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The gradient's slope and the true one, along a direction in which they differ, if they keep differing.
    ///
    /// Two step sizes are tried. Their disagreement measures rounding and ReLUs' kinks, and only an error
    /// well beyond it counts.
    pub(super) fn mismatch(&self, subject: &Subject) -> Result<Option<[f64; 2]>> {
        let step = self.resolution.step * subject.scale;
        let mut agreed = 0;
        let mut disagreed = 0;
        let mut example = [0.0; 2];
        while agreed < AGREEMENTS && disagreed < DISAGREEMENTS {
            let round = AGREEMENTS + agreed + disagreed;
            let slope = |step: f64| -> Result<f64> {
                let [up, down] = self.around(std::slice::from_ref(subject), round, &|_| step)?;
                Ok((up - down) / (2.0 * step))
            };
            let claimed = subject.claimed(round)?;
            let coarse = slope(step)?;
            let fine = slope(step / 3.0)?;
            let allowed = 4.0 * (coarse - fine).abs()
                + self.resolution.tolerance * subject.gradient_norm.max(fine.abs())
                + self.noise() / step;
            // This is false for a NaN, of which nothing can be said.
            if (fine - claimed).abs() > allowed {
                disagreed += 1;
                example = [claimed, fine];
            } else {
                agreed += 1;
            }
        }
        Ok((disagreed == DISAGREEMENTS).then_some(example))
    }
}
