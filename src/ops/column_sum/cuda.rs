//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::reduce::{self, Columns};
use crate::backend::cuda::{CudaForm, Hardware, Queue, Span, twins};

twins! {
    ColumnSum { columns: Columns, x: Span }
}

// SAFETY: the sums run over the shape of `x`, and `out` has one for each column.
unsafe impl CudaForm for super::ColumnSum<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        reduce::workspace(self.x, 1)
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { x, out } = *self;
        reduce::columns(queue, x, out, |columns| ColumnSum { columns, x: x.into() })
    }
}
