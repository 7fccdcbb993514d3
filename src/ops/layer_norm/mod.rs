//! Layer normalisation.

pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight` along each row. `weight` is f32.
#[derive(Clone, Copy)]
pub(crate) struct Standardised<'a> {
    pub x: &'a Array,
    pub weight: &'a Array,
    pub epsilon: f32,
}

/// Also adds the f32 `bias`. `y` may be `x`.
pub(crate) struct LayerNorm<'a> {
    pub of: Standardised<'a>,
    pub bias: &'a Array,
    pub y: &'a Array,
}

impl Contract for LayerNorm<'_> {
    fn is_void(&self) -> bool {
        self.y.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { of, bias, y } = *self;
        let dtype = list.activation_type(of.x);
        list.reads(of.weight, DType::F32, of.x.width());
        list.reads(bias, DType::F32, of.x.width());
        list.require(y.dims() == of.x.dims());
        list.maps(of.x, y, dtype, y.len());
    }

    fn work(&self) -> Work {
        Work::over([self.of.x, self.y])
    }
}

/// Adds to `dweight` and `dbias`. `dx` may be `dy`.
pub(crate) struct LayerNormGradient<'a> {
    pub of: Standardised<'a>,
    pub dy: &'a Array,
    pub dx: &'a Array,
    pub dweight: Option<&'a Array>,
    pub dbias: Option<&'a Array>,
}

impl Contract for LayerNormGradient<'_> {
    fn is_void(&self) -> bool {
        self.dy.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { of, dy, dx, dweight, dbias } = *self;
        let dtype = list.activation_type(of.x);
        list.reads(of.weight, DType::F32, of.x.width());
        list.require(dx.dims() == of.x.dims());
        list.reads(of.x, dtype, dx.len());
        list.maps(dy, dx, dtype, dx.len());
        list.writes(dweight, DType::F32, of.x.width());
        list.writes(dbias, DType::F32, of.x.width());
    }

    fn work(&self) -> Work {
        Work::over([self.of.x, self.dy, self.dx])
    }
}
