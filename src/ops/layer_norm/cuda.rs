//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::Array;
use crate::backend::cuda::reduce::{self, Columns};
use crate::backend::cuda::{CudaForm, Hardware, Queue, Span, Teams, room, twins};
use crate::ops::row_norm::GpuRows;

twins! {
    LayerNorm { of: GpuRows, bias: Span, y: Span }
    LayerMoments { of: GpuRows, moments: Span }
    LayerParameterGradient { columns: Columns, moments: Span, x: Span, dy: Span }
    LayerGradient { of: GpuRows, dy: Span, dx: Span }
}

/// The workspace of a backward: each row's mean and gain, and a parameter's partial sums.
fn pieces(x: &Array) -> [usize; 2] {
    [x.height().saturating_mul(2 * size_of::<f32>()), reduce::workspace(x, 1)]
}

// SAFETY: the contract gives every tensor one shape, and the parameters its width.
unsafe impl CudaForm for super::LayerNorm<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let of = self.of.on_gpu();
        let [bias, y] = [self.bias, self.y].map(Span::from);
        queue.in_teams(Teams::for_rows(self.y, &[of.x, of.weight, bias, y])?, LayerNorm { of, bias, y })
    }
}

// SAFETY: the contract gives every tensor one shape, and the parameters its width.
unsafe impl CudaForm for super::LayerNormGradient<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.dx))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let of = self.of.on_gpu();
        let [dy, dx] = [self.dy, self.dx].map(Span::from);
        let teams = Teams::for_rows(self.dx, &[of.x, of.weight, dy, dx])?;
        let [moments, _] = queue.split(pieces(self.dx))?;
        if self.dweight.is_some() {
            queue.in_teams(teams, LayerMoments { of, moments })?;
        }
        // The parameters' gradients come first, since `dx` may be `dy`.
        for (out, x) in [(self.dweight, of.x), (self.dbias, Span::default())] {
            let Some(out) = out else { continue };
            let first = |columns| LayerParameterGradient { columns, moments, x, dy };
            reduce::columns(queue.within_second(pieces(self.dx))?, self.dx, out, first)?;
        }
        queue.in_teams(teams, LayerGradient { of, dy, dx })
    }
}
