//! A module on seeded weights, fed seeded inputs, on the CPU.

use candle_core::{DType, Device, Tensor, Var};

use super::module::Instance;
use super::pass::{Arguments, ModulePass};
use super::signature::{Family, Input};
use crate::autograd::Init;
use crate::memory::watch::{Limits, Usage};
use crate::random::Key;
use crate::{Allocator, Bytes, Result};

/// Which made-up inputs to draw.
#[derive(Clone, Copy)]
pub(super) struct Draw {
    pub seed: u64,
    pub floats: Init,
    /// Whether integers are a mix of zeros and ones rather than all ones. Most tables and masks take either.
    pub mixed_integers: bool,
}

impl Draw {
    pub(super) const USUAL: Self = Self {
        seed: 0,
        floats: Init::Normal { mean: 0.0, deviation: 1.0, zeros: [0, 0] },
        mixed_integers: false,
    };
}

pub(super) struct Bench<'a> {
    pub instance: &'a Instance,
    pub family: Family,
    /// What it computes in.
    dtype: DType,
    /// Flat variables, in the binding's order.
    pub weights: Vec<Tensor>,
    pub limits: Limits,
}

fn drawn(init: Init, key: Key, count: usize, dtype: DType) -> Result<Tensor> {
    Ok(Tensor::from_iter((0..count).map(|index| init.value(key, index)), &Device::Cpu)?.to_dtype(dtype)?)
}

pub(super) fn elements(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?)
}

/// Whether `a` and `b` differ in shape, or by more than `tolerance` of `a`'s largest element. NaNs count as equal.
pub(super) fn differ(a: &Tensor, b: &Tensor, tolerance: f32) -> Result<bool> {
    if a.dims() != b.dims() {
        return Ok(true);
    }
    let ours = elements(a)?;
    let largest = ours.iter().filter(|x| x.is_finite()).fold(0.0, |top: f32, x| top.max(x.abs()));
    Ok(ours.iter().zip(elements(b)?).any(|(a, b)| (a - b).abs() > tolerance * largest))
}

impl<'a> Bench<'a> {
    /// It computes in `dtype`, and stops a pass that would take it past `room`.
    pub(super) fn new(instance: &'a Instance, family: &Family, dtype: DType, room: Bytes) -> Result<Self> {
        let limits = Limits { ceiling: Some(Allocator::allocated() + room), keeps_curve: false };
        let stored = if dtype == DType::F64 { dtype } else { DType::F32 };
        let mut weights = Vec::new();
        for (_, declared) in instance.tensors() {
            // Zeros and ones would hide whatever they multiply.
            let init = match declared.init {
                Init::Constant(value) => Init::Uniform { low: value + 0.05, high: value + 0.25 },
                other => other,
            };
            let values =
                drawn(init, Key::new(0).named(&declared.name), declared.dims.iter().product(), stored)?;
            weights.push(Var::from_tensor(&values)?.into_inner());
        }
        Ok(Self { instance, family: family.clone(), dtype, weights, limits })
    }

    pub(super) fn inputs(&self, rows: usize, draw: Draw) -> Result<Vec<Tensor>> {
        let inputs = self.family.at(rows).inputs;
        (0..)
            .zip(&inputs)
            .map(|(index, input)| self.input(input, Key::new(draw.seed << 32 | index), draw))
            .collect()
    }

    fn input(&self, input: &Input, key: Key, draw: Draw) -> Result<Tensor> {
        let dims = &input.dims[..];
        let count = dims.iter().product();
        if input.dtype.is_float() {
            return Ok(drawn(draw.floats, key, count, self.dtype)?.reshape(dims)?);
        }
        // A mask's row of nothing but zeros would give NaN.
        let width = dims.last().copied().filter(|_| dims.len() > 1).unwrap_or(usize::MAX);
        let is_one = |index: usize| {
            !draw.mixed_integers || index.is_multiple_of(width) || key.bits(index as u64) >> 63 == 1
        };
        let bits = Tensor::from_iter((0..count).map(|index| u8::from(is_one(index))), &Device::Cpu)?;
        Ok(bits.to_dtype(input.dtype)?.reshape(dims)?)
    }

    /// `tracked` says which weights, and then which inputs, Candle's graph follows.
    pub(super) fn run(
        &self,
        inputs: &[Tensor],
        training: bool,
        tracked: Vec<bool>,
    ) -> Result<(ModulePass, Usage)> {
        let weights = self.weights.clone();
        let arguments = Arguments { weights, inputs: inputs.to_vec(), dtype: self.dtype, training, tracked };
        ModulePass::run(self.instance, arguments, self.limits)
    }

    /// Of a pass with no graph.
    pub(super) fn outputs(&self, inputs: &[Tensor], training: bool) -> Result<Vec<Tensor>> {
        Ok(self.run(inputs, training, Vec::new())?.0.outputs)
    }

    /// Whether passes over the same inputs differ. A small output is tried often, as a dropout may spare it.
    pub(super) fn varies(&self, inputs: &[Tensor], training: bool) -> Result<bool> {
        let first = self.outputs(inputs, training)?;
        let count: usize = first.iter().map(Tensor::elem_count).sum();
        for _ in 0..(4096 / count.max(1)).clamp(1, 64) {
            for (a, b) in first.iter().zip(&self.outputs(inputs, training)?) {
                if differ(a, b, 0.0)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// `rows` of the `all` rows in `inputs`. An input that does not shrink is whole.
    pub(super) fn narrow(
        &self,
        inputs: &[Tensor],
        all: usize,
        rows: std::ops::Range<usize>,
    ) -> Result<Vec<Tensor>> {
        let mut narrowed = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            narrowed.push(match self.family.axis(index) {
                Some(axis) => {
                    let per_row = input.dim(axis)? / all;
                    input.narrow(axis, rows.start * per_row, rows.len() * per_row)?.force_contiguous()?
                }
                None => input.clone(),
            });
        }
        Ok(narrowed)
    }

    /// The rows of all `parts`, in order. An input that does not shrink is the first part's.
    pub(super) fn join(&self, parts: &[&[Tensor]]) -> Result<Vec<Tensor>> {
        let join = |index: usize| {
            let Some(axis) = self.family.axis(index) else { return Ok(parts[0][index].clone()) };
            let tensors: Vec<&Tensor> = parts.iter().map(|part| &part[index]).collect();
            Ok(Tensor::cat(&tensors, axis)?.contiguous()?)
        };
        (0..parts[0].len()).map(join).collect()
    }
}
