//! On a GPU, with the kernels of `kernels.cuh`.

use super::Function;
use crate::Result;
use crate::backend::cuda::{CudaForm, Queue, Span, twins};
use crate::random::Key;

twins! {
    Activate { x: Span, y: Span, function: Function }
    ActivateGradient { saved: Span, dy: Span, dx: Span, function: Function }
    Dropout { x: Span, y: Span, key: Key, rate: f32, gain: f32 }
}

// SAFETY: a thread takes one pack of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::Activate<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { function, x, y } = *self;
        let kernel = Activate { x: x.into(), y: y.into(), function };
        queue.elementwise(x, &[kernel.x, kernel.y], kernel)
    }
}

// SAFETY: a thread takes one pack of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::ActivateGradient<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { function, saved, dy, dx } = *self;
        let spans @ [saved, dy, dx] = [saved, dy, dx].map(Span::from);
        queue.elementwise(self.dx, &spans, ActivateGradient { saved, dy, dx, function })
    }
}

// SAFETY: a thread takes one pack of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::Dropout<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { key, rate, x, y } = *self;
        let kernel = Dropout { x: x.into(), y: y.into(), key, rate, gain: 1.0 / (1.0 - rate) };
        queue.elementwise(x, &[kernel.x, kernel.y], kernel)
    }
}
