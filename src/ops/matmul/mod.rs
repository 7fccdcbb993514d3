//! Matrix products, of operands in either orientation.

pub(super) mod check;
mod cpu;
mod cuda;
pub(crate) mod thin;

use candle_core::DType;

use super::quantise::Slab;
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
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { a, b, bias, out, accumulate } = *self;
        list.void_if(out.is_empty() || (accumulate && a.array.is_empty()));
        let dtype = list.activation_type(a.array);
        let (rows, depth) = a.size();
        list.reads_matrix(a);
        list.reads_matrix(b);
        list.require(a.padding.is_none() || !a.transposed || !b.transposed);
        list.require(b.size() == (depth, out.width()) && out.height() == rows);
        list.require([b.array, out].iter().all(|array| [dtype, DType::F32].contains(&array.dtype())));
        list.reads(bias, DType::F32, out.width());
        list.writes(out, out.dtype(), out.len());
        Work { flops: 2.0 * out.len() as f64 * depth as f64, ..Work::over([a.array, b.array, out]) }
    }
}

/// As [`Gemm`], with some rows of a weight for `b`, and some columns of an array for `out`. A bias may be added
/// with the product. The weight is `a`'s type, or in any form on a back end that mixes types.
pub(crate) struct SlabProduct<'a> {
    pub a: Matrix<'a>,
    pub slab: &'a Slab,
    pub transposed: bool,
    pub bias: Option<&'a Array>,
    /// Two more factors, as a [`Gemm`] takes them, whose product is added too: an adapter's second product.
    pub further: Option<[Matrix<'a>; 2]>,
    pub out: Matrix<'a>,
    pub accumulate: bool,
}

impl SlabProduct<'_> {
    /// The slab as a matrix, which means something only if it is not quantised.
    fn dense(&self) -> Matrix<'_> {
        let stored = self.slab.array.matrix();
        if self.transposed { stored.t() } else { stored }
    }
}

impl Contract for SlabProduct<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { a, slab, transposed, bias, further, out, .. } = *self;
        list.void_if(out.array.is_empty());
        let dtype = list.activation_type(a.array);
        let (rows, depth) = a.size();
        let stored = [slab.array.height(), slab.width];
        list.reads_matrix(a);
        list.require(a.padding.is_none() || !a.transposed);
        slab.declare(list);
        list.require(stored == if transposed { [out.columns, depth] } else { [depth, out.columns] });
        list.require(!stored.contains(&0) && !out.transposed && out.array.height() == rows);
        list.require([dtype, DType::F32].contains(&out.array.dtype()));
        list.reads(bias, DType::F32, out.columns);
        list.writes_matrix(out);
        let rank = further.map_or(0, |[left, _]| left.columns);
        if let Some([left, right]) = further {
            list.reads_matrix(left);
            list.reads_matrix(right);
            list.require(!a.transposed && !left.transposed && left.array.dtype() == dtype && rank > 0);
            list.require([left.size(), right.size()] == [(rows, rank), (rank, out.columns)]);
            list.require([dtype, DType::F32].contains(&right.array.dtype()));
        }
        let results = rows * out.columns;
        let decoded = if slab.code.is_some() { depth * out.columns } else { 0 };
        let moved =
            Work::over([&slab.array]).and(rows * depth, a.array.dtype()).and(results, out.array.dtype());
        Work { flops: 2.0 * results as f64 * (depth as f64 + rank as f64), ..moved.functions(decoded) }
    }
}
