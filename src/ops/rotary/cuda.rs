//! On a GPU, with the kernels of `kernels.cuh`.

use super::MOST_PAIRS;
use crate::Result;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, twins};

twins! {
    Rotate {
        x: Span, y: Span, steps: usize, width: usize, pairs: usize, first: usize, sign: f32,
        frequencies: [f32; MOST_PAIRS],
    }
}

// SAFETY: the contract makes each row whole heads, of no more pairs than the arguments hold.
unsafe impl CudaForm for super::Rotate<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { first, inverse, x, y, .. } = *self;
        let pairs = self.frequencies.len();
        let mut frequencies = [0.0; MOST_PAIRS];
        frequencies[..pairs].copy_from_slice(self.frequencies);
        let steps = x.dims()[1];
        let width = x.width();
        let sign = if inverse { -1.0 } else { 1.0 };
        let kernel = Rotate { x: x.into(), y: y.into(), steps, width, pairs, first, sign, frequencies };
        queue.typed(Kind::of(x)?, x.height() * pairs, kernel)
    }
}
