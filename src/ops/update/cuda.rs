//! On a GPU, with the kernels of `kernels.cuh`.

use super::{Rule, Slot};
use crate::Result;
use crate::backend::cuda::{Hardware, Kind, List, Numbers, Queue, Span, launch, reduce, room, twins};
use crate::backend::{Array, CudaForm, total};

/// A weight, its gradient and its two moments.
type State = [Span; 4];

twins! {
    SumSquares { arrays: List<Span, 128>, partials: Span, threads: usize, scale: f32, accumulate: bool }
    Update { states: List<State, 48>, rule: Rule }
}

/// The partial sums are a square of at most this side: its columns are summed, and then their sums.
const SIDE: usize = 256;

fn pieces(arrays: &[Array]) -> [usize; 2] {
    let longest = arrays.iter().map(Array::len).max().unwrap_or(0);
    [longest.div_ceil(8 * SIDE).clamp(1, SIDE) * SIDE, SIDE].map(|sums| sums * size_of::<f64>())
}

// SAFETY: the kernel takes each array's length from its span.
unsafe impl CudaForm for super::SumSquares<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.arrays))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { arrays, scale, totals } = *self;
        let [partials, columns] = queue.split(pieces(arrays))?;
        let threads = partials.bytes / size_of::<f64>();
        let spans: Vec<Span> = arrays.iter().map(Span::from).collect();
        for (index, (arrays, _)) in List::split(&spans, |_| 0).enumerate() {
            queue.untyped(threads, SumSquares { arrays, partials, threads, scale, accumulate: index > 0 })?;
        }
        let doubles = |span| Numbers { span, kind: Kind::F64 };
        reduce::sum(queue, partials, [threads / SIDE, SIDE], doubles(columns), false)?;
        reduce::sum(queue, columns, [SIDE, 1], doubles(launch::total(totals, total::SQUARES)?), true)
    }
}

// SAFETY: a thread takes one element of four f32 arrays of one size.
unsafe impl CudaForm for super::Update<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { rule, slots } = *self;
        let state =
            |slot: &Slot| [slot.weight.into(), slot.gradient.into(), slot.first.into(), slot.second.into()];
        let states: Vec<State> = slots.iter().map(state).collect();
        List::split(&states, |[weight, ..]| weight.bytes / size_of::<f32>())
            .try_for_each(|(states, threads)| queue.untyped(threads, Update { states, rule }))
    }
}
