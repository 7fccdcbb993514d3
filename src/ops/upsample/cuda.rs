//! On a GPU, with the kernel of `kernels.cuh`.

use super::Sampling;
use crate::Result;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, lanes, twins};

twins! {
    Resample { from: Span, to: Span, sampling: Sampling, from_sides: [usize; 2], to_sides: [usize; 2], width: usize }
}

// SAFETY: the contract makes one image `factor` times the other, and a cell's sources end with their axis.
unsafe impl CudaForm for super::Resample<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { sampling, from, to } = *self;
        let [from_sides, to_sides] = [from, to].map(|images| [images.dims()[1], images.dims()[2]]);
        let lanes = lanes(&[to.width()], &[from.into(), to.into()]);
        let width = to.width() / lanes;
        let kernel = Resample { from: from.into(), to: to.into(), sampling, from_sides, to_sides, width };
        queue.packed(Kind::of(to)?, lanes, to.len(), kernel)
    }
}
