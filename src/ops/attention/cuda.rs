//! On a GPU, with the kernels of `kernels.cuh`.

use super::Attention;
use crate::Result;
use crate::backend::cuda::{CudaForm, Hardware, Kind, Queue, Span, Teams, room, twins};

/// The kernels' `Inputs`.
#[derive(Clone, Copy)]
#[repr(C)]
struct GpuAttention {
    /// The query, keys, values, score, mask and weights.
    spans: [Span; 6],
    steps: usize,
    rows: usize,
    inner: usize,
    width: usize,
}

impl GpuAttention {
    fn of(of: Attention) -> Result<Self> {
        let [steps, rows, inner] = of.keys.shape("attention's keys")?;
        let spans = [of.query, of.keys, of.values, of.score, of.mask, of.weights].map(Span::from);
        Ok(Self { spans, steps, rows, inner, width: of.values.width() })
    }
}

twins! {
    Scores { of: GpuAttention, scores: Span }
    Context { of: GpuAttention, scores: Span, context: Span, columns: usize }
    WeightGradients { of: GpuAttention, dcontext: Span, dvalues: Span, dweights: Span }
    QueryGradient { of: GpuAttention, dweights: Span, dquery: Span, dscore: Span, dkeys: Span }
}

/// An f32 dot product for each step and row.
fn pieces(of: Attention) -> [usize; 1] {
    [of.mask.len().saturating_mul(size_of::<f32>())]
}

/// A team for each of those, of `length` terms.
fn teams(of: Attention, length: usize) -> Result<Teams> {
    Ok(Teams::over(of.mask.len(), length).typed(Kind::of(of.query)?))
}

// SAFETY: the contract sizes every array by the keys and the values.
unsafe impl CudaForm for super::Attend<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.of))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let of = GpuAttention::of(self.of)?;
        let [scores] = queue.split(pieces(self.of))?;
        queue.in_teams(teams(self.of, of.inner)?, Scores { of, scores })?;
        let columns = of.width.max(1);
        let kernel = Context { of, scores, context: self.context.into(), columns };
        queue.typed(Kind::of(self.context)?, of.rows * columns, kernel)
    }
}

// SAFETY: the contract sizes every array by the keys and the values.
unsafe impl CudaForm for super::AttendGradient<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.of))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { dcontext, dquery, dscore, dkeys, dvalues, .. } = *self;
        let [dcontext, dquery, dscore] = [dcontext, dquery, dscore].map(Span::from);
        let [dkeys, dvalues] = [dkeys, dvalues].map(Span::from);
        let of = GpuAttention::of(self.of)?;
        let [dweights] = queue.split(pieces(self.of))?;
        queue.in_teams(teams(self.of, of.width)?, WeightGradients { of, dcontext, dvalues, dweights })?;
        let kernel = QueryGradient { of, dweights, dquery, dscore, dkeys };
        queue.typed(Kind::of(self.of.query)?, of.rows * of.inner, kernel)
    }
}
