//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::reduce::Columns;
use crate::backend::cuda::rows::{Figures, figure_bytes, row_workspace};
use crate::backend::cuda::{Hardware, Kind, Queue, Span, reduce, room, twins};
use crate::backend::{Array, CudaForm};

twins! {
    RmsSums { figures: Figures, x: Span, dy: Span, weight: Span }
    RmsNorm { figures: Figures, x: Span, weight: Span, y: Span, epsilon: f32 }
    RmsWeightGradient { columns: Columns, figures: Figures, x: Span, dy: Span, epsilon: f32 }
    RmsGradient { figures: Figures, x: Span, dy: Span, weight: Span, dx: Span, epsilon: f32 }
}

/// The workspace of a backward: the rows' figures, and the weight's partial sums.
fn pieces(x: &Array) -> [usize; 2] {
    [figure_bytes(x), reduce::workspace(x, 1)]
}

// SAFETY: the contract gives every tensor one shape, and the weights its width.
unsafe impl CudaForm for super::RmsNorm<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        row_workspace(self.y)
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { of, y } = *self;
        let kind = Kind::of(y)?;
        let figures = Figures::of(queue, y)?;
        let x = of.x.into();
        let weight = of.weight.into();
        figures.gather(queue, kind, RmsSums { figures, x, dy: None.into(), weight })?;
        queue.typed(kind, y.len(), RmsNorm { figures, x, weight, y: y.into(), epsilon: of.epsilon })
    }
}

// SAFETY: the contract gives every tensor one shape, and the weights its width.
unsafe impl CudaForm for super::RmsNormGradient<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.dx))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { of, dy, dx, dweight } = *self;
        let kind = Kind::of(dx)?;
        let figures = Figures::of(queue, dx)?;
        let epsilon = of.epsilon;
        let [x, dy, weight] = [of.x, dy, of.weight].map(Span::from);
        figures.gather(queue, kind, RmsSums { figures, x, dy, weight })?;
        if let Some(dweight) = dweight {
            let first = |columns| RmsWeightGradient { columns, figures, x, dy, epsilon };
            reduce::columns(queue.within_second(pieces(dx))?, dx, dweight, first)?;
        }
        queue.typed(kind, dx.len(), RmsGradient { figures, x, dy, weight, dx: dx.into(), epsilon })
    }
}
