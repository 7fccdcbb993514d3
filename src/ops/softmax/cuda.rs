//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::CudaForm;
use crate::backend::cuda::rows::{Figures, row_workspace};
use crate::backend::cuda::{Hardware, Kind, Queue, Span, twins};

twins! {
    SoftmaxSums { figures: Figures, scores: Span, group: usize, scale: f32 }
    CausalSoftmax { figures: Figures, scores: Span, weights: Span, group: usize, scale: f32 }
    SoftmaxGradientSums { figures: Figures, weights: Span, dweights: Span }
    SoftmaxGradient { figures: Figures, weights: Span, dweights: Span, dscores: Span, scale: f32 }
}

// SAFETY: both arrays have one shape, in which no row sees past its end.
unsafe impl CudaForm for super::CausalSoftmax<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        row_workspace(self.weights)
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { scores, group, scale, weights } = *self;
        let [scores, weights] = [scores, weights].map(Span::from);
        let figures = Figures::of(queue, self.weights)?;
        figures.gather(queue, Kind::F32, true, SoftmaxSums { figures, scores, group, scale })?;
        queue.typed(
            Kind::of(self.weights)?,
            self.weights.len(),
            CausalSoftmax { figures, scores, weights, group, scale },
        )
    }
}

// SAFETY: the contract gives all three arrays one size.
unsafe impl CudaForm for super::SoftmaxGradient<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        row_workspace(self.weights)
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { weights, dweights, scale, dscores } = *self;
        let [weights, dweights, dscores] = [weights, dweights, dscores].map(Span::from);
        let figures = Figures::of(queue, self.dscores)?;
        figures.gather(
            queue,
            Kind::of(self.dscores)?,
            false,
            SoftmaxGradientSums { figures, weights, dweights },
        )?;
        queue.typed(
            Kind::of(self.dscores)?,
            self.dscores.len(),
            SoftmaxGradient { figures, weights, dweights, dscores, scale },
        )
    }
}
