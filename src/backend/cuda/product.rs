//! Row-major products in cuBLAS's column-major terms.

use super::driver::{Operand, Product, int};
use super::launch::{Numbers, Queue};
use crate::Result;
use crate::backend::array::Matrix;
use crate::error::require;

/// A row-major matrix.
#[derive(Clone, Copy)]
pub(crate) struct RowMajor {
    pub numbers: Numbers,
    /// Elements from one stored row to the next.
    pub stride: usize,
    pub transposed: bool,
}

impl RowMajor {
    pub(crate) fn dense(numbers: Numbers, width: usize) -> Self {
        Self { numbers, stride: width, transposed: false }
    }

    pub(crate) fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub(crate) fn of(matrix: Matrix) -> Result<Self> {
        Ok(Self {
            numbers: Numbers::of_matrix(matrix)?,
            stride: matrix.stride(),
            transposed: matrix.transposed,
        })
    }

    /// This matrix, and others that follow it `step` elements apart.
    pub(crate) fn every(self, step: usize) -> Batched {
        Batched { first: self, step }
    }
}

/// Matrices of one shape, evenly spaced.
#[derive(Clone, Copy)]
pub(crate) struct Batched {
    first: RowMajor,
    step: usize,
}

impl Batched {
    pub(crate) fn t(self) -> Self {
        self.first.t().every(self.step)
    }

    /// The same memory read as column-major, which is each matrix's transpose.
    fn operand(self) -> Result<Operand> {
        let RowMajor { numbers: Numbers { span, kind }, stride, transposed } = self.first;
        Ok(Operand { span, kind, lead: int(stride)?, step: self.step, transposed })
    }
}

/// `out = a b` or `out += a b`, where `a` is `m` by `k` and `out` is dense.
pub(crate) fn multiply(
    queue: Queue,
    [m, n, k]: [usize; 3],
    a: RowMajor,
    b: RowMajor,
    out: Numbers,
    accumulate: bool,
) -> Result<()> {
    if m == 0 || n == 0 || k == 0 {
        return if accumulate { Ok(()) } else { queue.zero(out.span) };
    }
    let [a, b, out] = [a, b, RowMajor::dense(out, n)].map(|matrix| matrix.every(0));
    multiply_batched(queue, [1, m, n, k], a, b, out, accumulate)
}

/// As [`multiply`], for each of `batch` sets of matrices. No size is zero.
pub(crate) fn multiply_batched(
    queue: Queue,
    [batch, m, n, k]: [usize; 4],
    a: Batched,
    b: Batched,
    out: Batched,
    accumulate: bool,
) -> Result<()> {
    let kinds = [a.first.numbers.kind, b.first.numbers.kind];
    require!(kinds[0] == kinds[1], "a product's operands must have one type on CUDA, not {kinds:?}");
    // outᵀ = bᵀ aᵀ, and each transpose is what cuBLAS sees in row-major memory.
    queue.multiply(&Product {
        m: int(n)?,
        n: int(m)?,
        k: int(k)?,
        batch: int(batch)?,
        a: b.operand()?,
        b: a.operand()?,
        c: out.operand()?,
        accumulate,
        tf32: queue.tf32,
    })
}
