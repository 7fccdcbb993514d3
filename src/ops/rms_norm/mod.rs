//! Root-mean-square normalisation.

pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// `x / sqrt(mean(x²) + epsilon) * weight` along each row. `weight` is f32.
#[derive(Clone, Copy)]
pub(crate) struct Rms<'a> {
    pub x: &'a Array,
    pub weight: &'a Array,
    pub epsilon: f32,
}

/// `y` may be `x`.
pub(crate) struct RmsNorm<'a> {
    pub of: Rms<'a>,
    pub y: &'a Array,
}

impl Contract for RmsNorm<'_> {
    fn is_void(&self) -> bool {
        self.y.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { of, y } = *self;
        let dtype = list.activation_type(of.x);
        list.reads(of.weight, DType::F32, of.x.width());
        list.require(y.dims() == of.x.dims());
        list.maps(of.x, y, dtype, y.len());
    }

    fn work(&self) -> Work {
        let Self { of, y } = *self;
        Work::over([of.x, y])
    }
}

/// Adds to `dweight`. `dx` may be `dy`.
pub(crate) struct RmsNormGradient<'a> {
    pub of: Rms<'a>,
    pub dy: &'a Array,
    pub dx: &'a Array,
    pub dweight: Option<&'a Array>,
}

impl Contract for RmsNormGradient<'_> {
    fn is_void(&self) -> bool {
        self.dy.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { of, dy, dx, dweight } = *self;
        let dtype = list.activation_type(of.x);
        list.reads(of.weight, DType::F32, of.x.width());
        list.require(dx.dims() == of.x.dims());
        list.reads(of.x, dtype, dx.len());
        list.maps(dy, dx, dtype, dx.len());
        list.writes(dweight, DType::F32, of.x.width());
    }

    fn work(&self) -> Work {
        let Self { of, dy, dx, .. } = *self;
        Work::over([of.x, dy, dx])
    }
}
