//! On a GPU, by cuBLAS.

use crate::Result;
use crate::backend::CudaForm;
use crate::backend::cuda::product::{Rows, multiply};
use crate::backend::cuda::{Numbers, Queue};
use crate::ops::copy::cuda::copy_rows;

// SAFETY: the contract makes the three matrices and the bias agree, each inside its array.
unsafe impl CudaForm for super::Gemm<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { a, b, bias, out, accumulate } = *self;
        // The bias goes in first, so that a 16-bit result is rounded once.
        if let Some(bias) = bias {
            copy_rows(queue, Numbers::of(bias)?, 0, out.matrix(), accumulate)?;
        }
        let (m, k) = a.size();
        let (_, n) = b.size();
        multiply(
            queue,
            [m, n, k],
            Rows::of(a)?,
            Rows::of(b)?,
            Numbers::of(out)?,
            accumulate || bias.is_some(),
        )
    }
}
