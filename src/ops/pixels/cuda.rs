//! On a GPU, with the kernels of `kernels.cuh`.

use candle_core::DType;

use crate::Result;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, twins};

twins! {
    Pixels { from: Span, to: Span, area: usize, scale: [f32; 3], shift: [f32; 3], from_bytes: bool }
}

// SAFETY: a thread takes one pixel of two arrays that hold the same images.
unsafe impl CudaForm for super::Pixels<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { from, scale, shift, to } = *self;
        let [_, height, width, _] = to.shape("a batch of images")?;
        let from_bytes = from.dtype() == DType::U8;
        let kernel =
            Pixels { from: from.into(), to: to.into(), area: height * width, scale, shift, from_bytes };
        queue.typed(Kind::of(to)?, to.height(), kernel)
    }
}
