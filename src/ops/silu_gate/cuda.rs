//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::{CudaForm, Queue, Span, twins};

twins! {
    SiluGate { gate: Span, up: Span, y: Span }
    SiluGateGradient { gate: Span, up: Span, dy: Span, dgate: Span, dup: Span }
}

// SAFETY: a thread takes one pack of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::SiluGate<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { gate, up, y } = *self;
        let spans @ [gate, up, y] = [gate, up, y].map(Span::from);
        queue.elementwise(self.y, &spans, SiluGate { gate, up, y })
    }
}

// SAFETY: a thread takes one pack of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::SiluGateGradient<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { gate, up, dy, dgate, dup } = *self;
        let spans @ [gate, up, dy, dgate, dup] = [gate, up, dy, dgate, dup].map(Span::from);
        queue.elementwise(self.dy, &spans, SiluGateGradient { gate, up, dy, dgate, dup })
    }
}
