//! On a GPU, with the kernel of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, twins};

twins! {
    ScaleBy { x: Span, y: Span, factor: f32 }
}

// SAFETY: a thread takes one element of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::Scale<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { factor, x, y } = *self;
        queue.typed(Kind::of(y)?, y.len(), ScaleBy { x: x.into(), y: y.into(), factor })
    }
}
