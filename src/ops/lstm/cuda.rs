//! On a GPU, with the kernels of `kernels.cuh`.

use super::LstmMemory;
use crate::Result;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, twins};

#[repr(C)]
struct Memory {
    gates: Span,
    cell: Span,
    mask: Span,
    width: usize,
}

impl From<LstmMemory<'_>> for Memory {
    fn from(LstmMemory { gates, cell, mask }: LstmMemory) -> Self {
        Self { gates: gates.into(), cell: cell.into(), mask: mask.into(), width: cell.width() }
    }
}

twins! {
    Lstm { of: Memory, input: Span, hidden: Span, state: Span, next: Span, next_cell: Span }
    LstmGradient { of: Memory, dnext: Span, dnext_cell: Span, dgates: Span, dstate: Span, dcell: Span }
}

// SAFETY: the contract sizes every array by the state's rows and width.
unsafe impl CudaForm for super::LstmStep<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { of, input, hidden, state, next, next_cell } = *self;
        let [input, hidden, state, next, next_cell] = [input, hidden, state, next, next_cell].map(Span::from);
        let kernel = Lstm { of: of.into(), input, hidden, state, next, next_cell };
        queue.typed(Kind::of(of.cell)?, of.cell.len(), kernel)
    }
}

// SAFETY: the contract sizes every array by the state's rows and width.
unsafe impl CudaForm for super::LstmGradient<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { of, dnext, dnext_cell, dgates, dstate, dcell } = *self;
        let [dnext, dnext_cell, dgates, dstate, dcell] =
            [dnext, dnext_cell, dgates, dstate, dcell].map(Span::from);
        let kernel = LstmGradient { of: of.into(), dnext, dnext_cell, dgates, dstate, dcell };
        queue.typed(Kind::of(of.cell)?, of.cell.len(), kernel)
    }
}
