//! On a GPU, with the kernels of `kernels.cuh`.

use super::{Rule, Slot};
use crate::Result;
use crate::backend::cuda::{
    CudaForm, Hardware, Kind, List, Numbers, Queue, Span, Teams, WARP, launch, reduce, room, twins,
};
use crate::backend::{Array, total};

/// A weight, its gradient and its two moments.
type State = [Span; 4];

twins! {
    SumSquares { arrays: List<Span, 128>, partials: Span, threads: usize, scale: f32, accumulate: bool }
    Update { states: List<State, 48>, rule: Rule }
}

/// The elements that a warp takes at a time: `BATCH * WARP` in the kernels.
const STRETCH: usize = 8 * WARP;
/// About what keeps the largest GPUs' memory busy.
const MOST_WARPS: usize = 4096;

/// For the sum of squares. Each leaves one partial sum.
fn warps(arrays: &[Array]) -> usize {
    let longest = arrays.iter().map(Array::len).max().unwrap_or(0);
    longest.div_ceil(STRETCH).clamp(1, MOST_WARPS)
}

fn pieces(arrays: &[Array]) -> [usize; 1] {
    [warps(arrays) * size_of::<f64>()]
}

// SAFETY: the kernel takes each array's length from its span.
unsafe impl CudaForm for super::SumSquares<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.arrays))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { arrays, scale, totals } = *self;
        let [partials] = queue.split(pieces(arrays))?;
        let warps = warps(arrays);
        let spans: Vec<Span> = arrays.iter().map(Span::from).collect();
        for (index, (arrays, _)) in List::split(&spans, |_| 0).enumerate() {
            let kernel = SumSquares { arrays, partials, threads: warps * WARP, scale, accumulate: index > 0 };
            queue.in_teams(Teams::warps(warps), kernel)?;
        }
        let total = Numbers { span: launch::total(totals, total::SQUARES)?, kind: Kind::F64 };
        reduce::sum(queue, partials, [warps, 1], total, true)
    }
}

// SAFETY: a thread takes its elements from four f32 arrays of one size, and stops at their end.
unsafe impl CudaForm for super::Update<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { rule, slots } = *self;
        let state =
            |slot: &Slot| [slot.weight.into(), slot.gradient.into(), slot.first.into(), slot.second.into()];
        let states: Vec<State> = slots.iter().map(state).collect();
        List::split(&states, |[weight, ..]| (weight.bytes / size_of::<f32>()).div_ceil(STRETCH) * WARP)
            .try_for_each(|(states, threads)| queue.untyped(threads, Update { states, rule }))
    }
}
