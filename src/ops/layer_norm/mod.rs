//! Layer normalisation.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use super::row_norm::RowNorm;
use crate::backend::{Array, Contract, Operands, Work};

/// `y = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` along each row. `bias` is f32. `y` may be `x`.
pub(crate) struct LayerNorm<'a> {
    pub of: RowNorm<'a>,
    pub bias: &'a Array,
    pub y: &'a Array,
}

impl Contract for LayerNorm<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, bias, y } = *self;
        of.declare_forward(list, y);
        list.reads(bias, DType::F32, of.x.width());
        Work::over([of.x, y])
    }
}

/// Adds to `dweight` and `dbias`. `dx` may be `dy`.
pub(crate) struct LayerNormGradient<'a> {
    pub of: RowNorm<'a>,
    pub dy: &'a Array,
    pub dx: &'a Array,
    pub dweight: Option<&'a Array>,
    pub dbias: Option<&'a Array>,
}

impl Contract for LayerNormGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, dy, dx, dweight, dbias } = *self;
        of.declare_backward(list, dy, dx);
        list.writes(dweight, DType::F32, of.x.width());
        list.writes(dbias, DType::F32, of.x.width());
        Work::over([of.x, dy, dx])
    }
}
