//! On a GPU, by cuBLAS.

use crate::Result;
use crate::backend::cuda::product::{RowMajor, multiply, multiply_batched};
use crate::backend::cuda::{CudaForm, Numbers, Queue};
use crate::error::require;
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
        let accumulate = accumulate || bias.is_some();
        multiply(queue, [m, n, k], RowMajor::of(a)?, RowMajor::of(b)?, Numbers::of(out)?, accumulate)
    }
}

// SAFETY: as above.
unsafe impl CudaForm for super::SlabProduct<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { a, slab, bias, further, out, accumulate, .. } = *self;
        require!(slab.code.is_none(), "a quantised weight must be decoded before a product on CUDA");
        let put_bias = |bias, accumulate| copy_rows(queue, Numbers::of(bias)?, 0, out, accumulate);
        // A term that may be small is rounded only together with the product, so a bias then comes last.
        let [early, late] = if accumulate || further.is_some() { [None, bias] } else { [bias, None] };
        early.map_or(Ok(()), |bias| put_bias(bias, false))?;
        for (index, [a, b]) in further.into_iter().chain([[a, self.dense()]]).enumerate() {
            let (m, k) = a.size();
            let [a, b, c] =
                [RowMajor::of(a)?, RowMajor::of(b)?, RowMajor::of(out)?].map(|rows| rows.every(0));
            multiply_batched(
                queue,
                [1, m, out.columns, k],
                a,
                b,
                c,
                accumulate || early.is_some() || index > 0,
            )?;
        }
        late.map_or(Ok(()), |bias| put_bias(bias, true))
    }
}
