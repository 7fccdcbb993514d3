//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, lanes, twins};

twins! {
    SiluGate { gate: Span, up: Span, y: Span }
    SiluGateGradient { gate: Span, up: Span, dy: Span, dgate: Span, dup: Span }
}

// SAFETY: a thread takes one pack of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::SiluGate<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { gate, up, y } = *self;
        let spans @ [gate, up, y] = [gate, up, y].map(Span::from);
        queue.packed(
            Kind::of(self.y)?,
            lanes(&[self.y.len()], &spans),
            self.y.len(),
            SiluGate { gate, up, y },
        )
    }
}

// SAFETY: a thread takes one pack of arrays that the contract gives one type and size.
unsafe impl CudaForm for super::SiluGateGradient<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { gate, up, dy, dgate, dup } = *self;
        let spans @ [gate, up, dy, dgate, dup] = [gate, up, dy, dgate, dup].map(Span::from);
        let kernel = SiluGateGradient { gate, up, dy, dgate, dup };
        queue.packed(Kind::of(self.dy)?, lanes(&[self.dy.len()], &spans), self.dy.len(), kernel)
    }
}
