//! Sums down a matrix's columns, such as a bias's gradient.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// Adds `x`'s rows to `out`, which is f32 or f64.
pub(crate) struct ColumnSum<'a> {
    pub x: &'a Array,
    pub out: &'a Array,
}

impl Contract for ColumnSum<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { x, out } = *self;
        list.void_if(x.is_empty());
        list.reads_activations(x);
        list.require(matches!(out.dtype(), DType::F32 | DType::F64));
        list.writes(out, out.dtype(), x.width());
        Work::over([x])
    }
}
