//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, twins};

twins! {
    Gru { input: Span, hidden: Span, state: Span, mask: Span, gates: Span, next: Span, width: usize }
    GruGradient {
        gates: Span, state: Span, mask: Span, dnext: Span, dinput: Span, dhidden: Span, dstate: Span,
        width: usize,
    }
}

// SAFETY: the contract sizes every array by the state's rows and width.
unsafe impl CudaForm for super::Gru<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { input, hidden, state, mask, gates, next } = *self;
        let [input, hidden, state, gates, next] = [input, hidden, state, gates, next].map(Span::from);
        let kernel = Gru { input, hidden, state, mask: mask.into(), gates, next, width: self.state.width() };
        queue.typed(Kind::of(self.state)?, self.state.len(), kernel)
    }
}

// SAFETY: the contract sizes every array by the state's rows and width.
unsafe impl CudaForm for super::GruGradient<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { gates, state, mask, dnext, dinput, dhidden, dstate } = *self;
        let [gates, state, dnext, dinput, dhidden, dstate] =
            [gates, state, dnext, dinput, dhidden, dstate].map(Span::from);
        let mask = mask.into();
        let width = self.state.width();
        let kernel = GruGradient { gates, state, mask, dnext, dinput, dhidden, dstate, width };
        queue.typed(Kind::of(self.state)?, self.state.len(), kernel)
    }
}
