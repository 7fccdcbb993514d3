//! Batch normalisation, with its ReLU and residual sum.

pub(super) mod check;
mod cpu;
mod cuda;
mod spans;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// A normalisation: `y = x * scale + shift`, with `scale = weight / sqrt(variance + epsilon)` and
/// `shift = bias - mean * scale`. All four arrays are f32 `[C]`.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub mean: &'a Array,
    pub variance: &'a Array,
    pub weight: &'a Array,
    pub bias: &'a Array,
    pub epsilon: f32,
}

impl<'a> Norm<'a> {
    fn operands(self, list: &mut Operands<'a>, channels: usize) {
        for row in [self.mean, self.variance, self.weight, self.bias] {
            list.reads(row, DType::F32, channels);
        }
    }
}

/// Where the ReLU after a normalisation lets a gradient through.
#[derive(Clone, Copy)]
pub(crate) enum Gate<'a> {
    /// Everywhere: there is no ReLU.
    Open,
    /// Where `x * scale + shift` is above zero.
    Recomputed,
    /// Where this saved output is above zero.
    Output(&'a Array),
}

/// What both halves of a normalisation's backward read. Below, `g` is `dy` where the gate is open
/// and zero elsewhere, and `x̂ = (x - mean) / sqrt(variance + epsilon)`.
#[derive(Clone, Copy)]
pub(crate) struct NormBackward<'a> {
    pub x: &'a Array,
    pub dy: &'a Array,
    pub norm: Norm<'a>,
    pub gate: Gate<'a>,
    /// f64 `[2,C]`: the sums of `g` and of `g * x̂`.
    pub sums: &'a Array,
}

impl<'a> NormBackward<'a> {
    fn inputs(&self) -> impl Iterator<Item = &'a Array> {
        let output = if let Gate::Output(y) = self.gate { Some(y) } else { None };
        [self.x, self.dy].into_iter().chain(output)
    }
}

/// Adds each channel's sum and sum of squares to the f64 `[2,C]` `sums`, accurately even when
/// the mean is far larger than the spread.
pub(crate) struct Moments<'a> {
    pub x: &'a Array,
    pub sums: &'a Array,
}

impl Contract for Moments<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { x, sums } = *self;
        list.void_if(x.is_empty());
        list.reads_activations(x);
        list.writes(sums, DType::F64, 2 * x.width());
        Work::over([x])
    }
}

/// The f32 mean and biased variance of the `count` values whose moments are `sums`.
pub(crate) struct Statistics<'a> {
    pub sums: &'a Array,
    pub count: usize,
    pub mean: &'a Array,
    pub variance: &'a Array,
}

impl Contract for Statistics<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { sums, mean, variance, .. } = *self;
        list.void_if(mean.is_empty());
        list.reads(sums, DType::F64, 2 * mean.len());
        list.writes(mean, DType::F32, mean.len());
        list.writes(variance, DType::F32, mean.len());
        Work::over([sums])
    }
}

/// `y = norm(x) + residual`, then the ReLU if asked. `y` may be `x`.
pub(crate) struct Normalize<'a> {
    pub x: &'a Array,
    pub norm: Norm<'a>,
    pub residual: Option<&'a Array>,
    pub relu: bool,
    pub y: &'a Array,
}

impl Contract for Normalize<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { x, norm, residual, y, .. } = *self;
        list.void_if(x.is_empty());
        let dtype = list.maps_activations(x, y);
        list.reads(residual, dtype, x.len());
        norm.operands(list, x.width());
        Work::over([x, y].into_iter().chain(residual))
    }
}

/// Adds to `sums`.
pub(crate) struct NormGradientSums<'a>(pub NormBackward<'a>);

impl Contract for NormGradientSums<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let of = self.0;
        list.void_if(of.x.is_empty());
        let dtype = list.activation_type(of.x);
        of.inputs().for_each(|input| list.reads(input, dtype, of.x.len()));
        of.norm.operands(list, of.x.width());
        list.writes(of.sums, DType::F64, 2 * of.x.width());
        Work::over(of.inputs())
    }
}

/// `dx = scale * (g - sums[0] / count - x̂ * sums[1] / count)` and `dresidual = g`.
/// Either may be `x` or `dy`.
pub(crate) struct NormGradient<'a> {
    pub of: NormBackward<'a>,
    pub count: usize,
    pub dx: &'a Array,
    pub dresidual: Option<&'a Array>,
}

impl Contract for NormGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, dx, dresidual, .. } = *self;
        list.void_if(of.x.is_empty());
        let dtype = list.activation_type(of.x);
        list.in_place(|list| {
            of.inputs().for_each(|input| list.reads(input, dtype, of.x.len()));
            list.writes(dx, dtype, of.x.len());
            list.writes(dresidual, dtype, of.x.len());
        });
        of.norm.operands(list, of.x.width());
        list.reads(of.sums, DType::F64, 2 * of.x.width());
        Work::over(of.inputs().chain([dx]).chain(dresidual))
    }
}
