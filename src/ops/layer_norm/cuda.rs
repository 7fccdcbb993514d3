//! On a GPU, with the kernels of `kernels.cuh`.

use super::Standardised;
use crate::Result;
use crate::backend::cuda::reduce::Columns;
use crate::backend::cuda::{Hardware, Kind, Queue, Span, lanes, reduce, room, twins};
use crate::backend::{Array, CudaForm};

#[derive(Clone, Copy)]
#[repr(C)]
struct RowMoments {
    figures: Span,
    rows: usize,
    width: usize,
    parts: usize,
}

twins! {
    LayerSums { moments: RowMoments, x: Span, dy: Span, weight: Span }
    LayerJoin { moments: RowMoments, epsilon: f32 }
    LayerNorm { moments: RowMoments, x: Span, weight: Span, bias: Span, y: Span }
    LayerParameterGradient { columns: Columns, moments: RowMoments, x: Span, dy: Span }
    LayerGradient { moments: RowMoments, x: Span, dy: Span, weight: Span, dx: Span }
}

/// Threads for each row: a warp at most.
fn parts(x: &Array) -> usize {
    x.width().div_ceil(8).min(32)
}

fn figure_bytes(x: &Array) -> usize {
    x.height().saturating_mul(parts(x) * 4 * size_of::<f32>())
}

/// The workspace of a backward: the rows' figures, and a parameter's partial sums.
fn pieces(x: &Array) -> [usize; 2] {
    [figure_bytes(x), reduce::workspace(x, 1)]
}

/// Leaves each row's figures at the start of the workspace.
fn gather(queue: Queue, of: Standardised, dy: Option<&Array>) -> Result<RowMoments> {
    let [figures] = queue.split([figure_bytes(of.x)])?;
    let moments = RowMoments { figures, rows: of.x.height(), width: of.x.width(), parts: parts(of.x) };
    let sums = LayerSums { moments, x: of.x.into(), dy: dy.into(), weight: of.weight.into() };
    queue.typed(Kind::of(of.x)?, moments.rows * moments.parts, sums)?;
    queue.untyped(moments.rows, LayerJoin { moments, epsilon: of.epsilon })?;
    Ok(moments)
}

// SAFETY: the contract gives every tensor one shape, and the parameters its width.
unsafe impl CudaForm for super::LayerNorm<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&[figure_bytes(self.y)])
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let moments = gather(queue, self.of, None)?;
        let spans @ [x, weight, bias, y] = [self.of.x, self.of.weight, self.bias, self.y].map(Span::from);
        let kernel = LayerNorm { moments, x, weight, bias, y };
        queue.packed(Kind::of(self.y)?, lanes(&[moments.width], &spans), self.y.len(), kernel)
    }
}

// SAFETY: the contract gives every tensor one shape, and the parameters its width.
unsafe impl CudaForm for super::LayerNormGradient<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.dx))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let moments = gather(queue, self.of, Some(self.dy))?;
        let spans @ [x, dy, weight, dx] = [self.of.x, self.dy, self.of.weight, self.dx].map(Span::from);
        for (out, x) in [(self.dweight, x), (self.dbias, Span::default())] {
            let Some(out) = out else { continue };
            let first = |columns| LayerParameterGradient { columns, moments, x, dy };
            reduce::columns(queue.within_second(pieces(self.dx))?, self.dx, out, first)?;
        }
        let kernel = LayerGradient { moments, x, dy, weight, dx };
        queue.packed(Kind::of(self.dx)?, lanes(&[moments.width], &spans), self.dx.len(), kernel)
    }
}
