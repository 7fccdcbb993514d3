//! Matrix products, of operands in either orientation.

#[cfg(any(feature = "cli", test))]
pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use candle_core::DType;

use crate::backend::{Array, Contract, Matrix, Operands, Work};

/// `out = a b + bias`, or `out += a b`. `out` is `a`'s type or f32, and `bias` f32.
/// `b` is `a`'s type, or f32 on a back end that mixes types.
pub(crate) struct Gemm<'a> {
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
    pub bias: Option<&'a Array>,
    pub out: &'a Array,
    pub accumulate: bool,
}

impl Contract for Gemm<'_> {
    fn is_void(&self) -> bool {
        self.out.is_empty() || (self.accumulate && self.a.array.is_empty())
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { a, b, bias, out, .. } = *self;
        let dtype = list.activation_type(a.array);
        let (rows, depth) = a.size();
        list.reads_matrix(a);
        list.reads_matrix(b);
        list.require(b.size() == (depth, out.width()) && out.height() == rows);
        list.require([b.array, out].iter().all(|array| [dtype, DType::F32].contains(&array.dtype())));
        list.reads(bias, DType::F32, out.width());
        list.writes(out, out.dtype(), out.len());
    }

    fn work(&self) -> Work {
        let Self { a, b, out, .. } = *self;
        Work { flops: 2.0 * out.len() as f64 * a.size().1 as f64, ..Work::over([a.array, b.array, out]) }
    }
}
