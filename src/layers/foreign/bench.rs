//! A module on seeded weights, fed seeded inputs, on the CPU.

use std::ops::Range;

use candle_core::{DType, Device, Tensor, Var};

use super::module::Instance;
use super::pass::{Arguments, ModulePass};
use super::record::Gradients;
use super::signature::{Family, Input};
use crate::memory::watch::{Limits, Usage};
use crate::nn::Masks;
use crate::params::Init;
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
    /// For a module that takes a logarithm, or probabilities.
    pub(super) const POSITIVE: Self = Self { floats: Init::Uniform { low: 0.1, high: 0.9 }, ..Self::USUAL };
}

pub(super) struct Bench<'a> {
    pub instance: &'a Instance,
    pub family: Family,
    /// What it computes in.
    dtype: DType,
    /// Flat variables, in the binding's order.
    pub weights: Vec<Tensor>,
    pub limits: Limits,
    /// Where in a batch its inputs are taken to lie, for the twin of dropout.
    pub rows: Range<usize>,
}

fn drawn(init: Init, key: Key, count: usize, dtype: DType) -> Result<Tensor> {
    Ok(Tensor::from_iter((0..count).map(|index| init.value(key, index)), &Device::Cpu)?.to_dtype(dtype)?)
}

/// A flat variable. Drawing all of a large one would take longer than running it, so its values come round
/// again, after a prime number of them so that its rows still differ.
fn drawn_weight(init: Init, key: Key, count: usize, dtype: DType) -> Result<Tensor> {
    const PERIOD: usize = 65_521;
    let mut values = Vec::with_capacity(count);
    values.extend((0..count.min(PERIOD)).map(|index| init.value(key, index)));
    while values.len() < count {
        values.extend_from_within(..PERIOD.min(count - values.len()));
    }
    let variable = match dtype {
        DType::F64 => Var::from_vec(values.into_iter().map(f64::from).collect(), count, &Device::Cpu),
        _ => Var::from_vec(values, count, &Device::Cpu),
    };
    Ok(variable?.into_inner())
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

/// Whether two passes' outputs differ at all.
pub(super) fn any_differ(first: &[Tensor], second: &[Tensor]) -> Result<bool> {
    first.iter().zip(second).try_fold(false, |found, (a, b)| Ok(found || differ(a, b, 0.0)?))
}

impl<'a> Bench<'a> {
    /// It computes in `dtype`, and stops a pass that would take it past `room`.
    pub(super) fn new(instance: &'a Instance, family: &Family, dtype: DType, room: Bytes) -> Result<Self> {
        let limits = Limits { ceiling: Some(Allocator::allocated() + room), keeps_curve: false };
        let mut weights = Vec::new();
        for (_, declared) in instance.tensors() {
            // Zeros and ones would hide whatever they multiply.
            let init = match declared.init {
                Init::Constant(value) => Init::Uniform { low: value + 0.05, high: value + 0.25 },
                other => other,
            };
            let key = Key::new(0).named(&declared.name);
            weights.push(drawn_weight(init, key, declared.dims.iter().product(), dtype)?);
        }
        Ok(Self { instance, family: family.clone(), dtype, weights, limits, rows: 0..1 })
    }

    pub(super) fn inputs(&self, rows: usize, draw: Draw) -> Result<Vec<Tensor>> {
        let inputs = self.family.at(rows).inputs;
        let draw_one = |(index, input)| self.input(input, Key::new(draw.seed << 32 | index), draw);
        (0..).zip(&inputs).map(draw_one).collect()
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
        ModulePass::run(self.instance, Arguments { tracked, ..self.arguments(inputs, training) }, self.limits)
    }

    fn arguments(&self, inputs: &[Tensor], training: bool) -> Arguments {
        Arguments {
            weights: self.weights.clone(),
            inputs: inputs.to_vec(),
            dtype: self.dtype,
            training,
            tracked: Vec::new(),
            masks: Masks::graded(self.rows.clone()),
        }
    }

    pub(super) fn backward(&self, pass: &ModulePass, seeds: &[Option<Tensor>]) -> Result<(Gradients, Usage)> {
        pass.record.backward(self.instance, self.weights.clone(), seeds, self.limits)
    }

    /// As [`Self::outputs`], on other `weights`.
    pub(super) fn outputs_with(
        &self,
        weights: Vec<Tensor>,
        inputs: &[Tensor],
        training: bool,
    ) -> Result<Vec<Tensor>> {
        let arguments = Arguments { weights, ..self.arguments(inputs, training) };
        Ok(ModulePass::run(self.instance, arguments, self.limits)?.0.outputs)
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
            if any_differ(&first, &self.outputs(inputs, training)?)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `rows` of the `all` rows in `inputs`. An input that does not shrink is whole.
    pub(super) fn narrow(&self, inputs: &[Tensor], all: usize, rows: Range<usize>) -> Result<Vec<Tensor>> {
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
