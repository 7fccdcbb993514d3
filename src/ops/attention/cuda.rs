//! On a GPU, with the kernels of `kernels.cuh`.

use super::Attention;
use crate::Result;
use crate::backend::CudaForm;
use crate::backend::cuda::{Hardware, Kernel, Kind, Numbers, Queue, Span, reduce, room, twins};

#[derive(Clone, Copy)]
#[repr(C)]
struct Inputs {
    /// The query, keys, values, score, mask and weights.
    spans: [Span; 6],
    steps: usize,
    rows: usize,
    inner: usize,
    width: usize,
}

impl Inputs {
    fn of(of: Attention) -> Result<Self> {
        let [steps, rows, inner] = of.keys.shape("attention's keys")?;
        let spans = [of.query, of.keys, of.values, of.score, of.mask, of.weights].map(Span::from);
        Ok(Self { spans, steps, rows, inner, width: of.values.width() })
    }
}

twins! {
    Scores { of: Inputs, partials: Span, parts: usize }
    Context { of: Inputs, scores: Span, context: Span, columns: usize }
    WeightGradients { of: Inputs, dcontext: Span, dvalues: Span, partials: Span, parts: usize }
    QueryGradient { of: Inputs, dweights: Span, dquery: Span, dscore: Span, dkeys: Span }
}

/// Threads for each dot product: a warp, which then reads whole lines of memory.
const PARTS: usize = 32;

fn pieces(of: Attention) -> [usize; 2] {
    [PARTS * size_of::<f64>(), size_of::<f32>()].map(|bytes| of.mask.len().saturating_mul(bytes))
}

/// The f32 `[S,B]` dot products whose parts the `first` stage writes.
fn dots<K: Kernel>(queue: Queue, of: Attention, first: impl FnOnce(Span) -> K) -> Result<Span> {
    let [partials, span] = queue.split(pieces(of))?;
    let slots = of.mask.len();
    queue.typed(Kind::of(of.query)?, slots * PARTS, first(partials))?;
    reduce::sum(queue, partials, [PARTS, slots], Numbers { span, kind: Kind::F32 }, false)?;
    Ok(span)
}

// SAFETY: the contract sizes every array by the keys and the values.
unsafe impl CudaForm for super::Attend<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.of))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { context, .. } = *self;
        let of = Inputs::of(self.of)?;
        let scores = dots(queue, self.of, |partials| Scores { of, partials, parts: PARTS })?;
        let columns = of.width.max(1);
        queue.typed(
            Kind::of(context)?,
            of.rows * columns,
            Context { of, scores, context: context.into(), columns },
        )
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
        let of = Inputs::of(self.of)?;
        let dweights = dots(queue, self.of, |partials| WeightGradients {
            of,
            dcontext,
            dvalues,
            partials,
            parts: PARTS,
        })?;
        let kernel = QueryGradient { of, dweights, dquery, dscore, dkeys };
        queue.typed(Kind::of(self.of.query)?, of.rows * of.inner, kernel)
    }
}
