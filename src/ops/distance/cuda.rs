//! On a GPU, with the kernel of `kernels.cuh`.

use super::Measure;
use crate::Result;
use crate::backend::cuda::{CudaForm, Hardware, Kind, Numbers, Queue, Span, launch, reduce, room, twins};
use crate::backend::total;

twins! {
    Distance {
        predictions: Numbers, targets: Numbers, dpredictions: Span, dtargets: Span, partials: Span,
        count: usize, threads: usize, measure: Measure, scale: f32,
    }
}

/// The threads' sums make a square of at most this side, which is summed down and then across.
const MOST_SIDE: usize = 256;

impl super::Distance<'_> {
    fn side(&self) -> usize {
        (self.predictions.len() / 8).isqrt().clamp(1, MOST_SIDE)
    }

    fn pieces(&self) -> [usize; 2] {
        [self.side().pow(2), self.side()].map(|sums| sums * size_of::<f64>())
    }
}

// SAFETY: the contract gives all four arrays one size, and each gradient its values' type.
unsafe impl CudaForm for super::Distance<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&self.pieces())
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let side = self.side();
        let [partials, row] = queue.split(self.pieces())?;
        let kernel = Distance {
            predictions: Numbers::of(self.predictions)?,
            targets: Numbers::of(self.targets)?,
            dpredictions: self.dpredictions.into(),
            dtargets: self.dtargets.into(),
            partials,
            count: self.predictions.len(),
            threads: side * side,
            measure: self.measure,
            scale: self.scale,
        };
        queue.untyped(kernel.threads, kernel)?;
        let doubles = |span| Numbers { span, kind: Kind::F64 };
        reduce::sum(queue, partials, [side, side], doubles(row), false)?;
        reduce::sum(queue, row, [side, 1], doubles(launch::total(self.totals, total::LOSS)?), true)
    }
}
