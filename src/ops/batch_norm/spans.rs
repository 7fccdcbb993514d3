//! The CPU's loops run over *spans* of several whole rows, with each channel's constants repeated to
//! match, so that they are long however few the channels.

use std::ops::Range;

use crate::backend::Array;
use crate::backend::cpu::{ArrayView, Held, Machine, as_doubles};

/// The most elements in a span of several rows.
const WIDTH: usize = 256;

/// Spans that are summed in f32 before the sums move to f64.
const GROUP: usize = 32;

/// The most tasks that a sum is cut into. Fixed, so that its order does not depend on the machine.
const TASKS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Spans {
    pub channels: usize,
    /// Elements in a whole span.
    pub width: usize,
    pub total: usize,
}

impl Spans {
    pub(super) fn of(x: &Array) -> Self {
        Self { channels: x.width(), width: (WIDTH / x.width()).max(1) * x.width(), total: x.len() }
    }

    pub(super) fn count(self) -> usize {
        self.total.div_ceil(self.width)
    }

    pub(super) fn tasks(self) -> usize {
        self.count().div_ceil(4 * GROUP).min(TASKS)
    }

    /// The start and length of each of `spans`.
    #[inline(always)]
    pub(super) fn each(self, spans: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        spans.map(move |span| (span * self.width, self.width.min(self.total - span * self.width)))
    }

    /// Reads the span at `start`, and asks for a later one. The hardware loses track of arrays that are read in turn.
    #[inline(always)]
    pub(super) fn read<'a, T: Held>(self, array: ArrayView<'a>, start: usize, len: usize) -> &'a [T] {
        array.prefetch(start + 8 * self.width, self.width);
        array.slice(start, len)
    }

    pub(super) fn buffers<T: Clone + Default, const N: usize>(self) -> [Vec<T>; N] {
        std::array::from_fn(|_| vec![T::default(); self.width])
    }

    /// `spans` in the groups that are summed in f32.
    #[inline(always)]
    pub(super) fn groups(spans: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        spans.clone().step_by(GROUP).map(move |first| first..spans.end.min(first + GROUP))
    }

    pub(super) fn repeat(self, value: impl Fn(usize) -> f32) -> Vec<f32> {
        (0..self.channels).map(value).collect::<Vec<_>>().repeat(self.width / self.channels)
    }

    /// Adds to the f64 `[2,C]` `sums` what `sum` adds, for each task's spans, to that task's own two rows.
    pub(super) fn reduce(
        self,
        cpu: Machine,
        sums: &Array,
        scratch: &mut [f32],
        sum: &(dyn Fn(Range<usize>, &mut [f64]) + Sync),
    ) {
        let count = self.count();
        let tasks = self.tasks();
        let size = sums.len();
        // One spare element lets each task's piece be aligned.
        let piece = 2 * size + 1;
        let shared = cpu.share(scratch);
        cpu.tasks(tasks, &|task| {
            // SAFETY: this piece is the task's own.
            let mine = &mut as_doubles(unsafe { shared.slice_mut(task * piece, piece) })[..size];
            mine.fill(0.0);
            sum(count * task / tasks..count * (task + 1) / tasks, mine);
        });
        // SAFETY: the tasks are done, and the contract lets no other operand overlap the sums.
        let sums = unsafe { cpu.view(sums).all_mut::<f64>() };
        for partial in scratch.chunks_exact_mut(piece).take(tasks) {
            sums.iter_mut().zip(as_doubles(partial)).for_each(|(sum, part)| *sum += *part);
        }
    }

    /// Adds a span's worth of two kinds of term to their channels' sums.
    #[inline(always)]
    pub(super) fn fold(self, sums: &mut [f64], len: usize, terms: impl Fn(usize) -> (f64, f64)) {
        let (first, second) = sums.split_at_mut(self.channels);
        for row in (0..len).step_by(self.channels) {
            for (channel, (first, second)) in first.iter_mut().zip(&mut *second).enumerate() {
                let terms = terms(row + channel);
                *first += terms.0;
                *second += terms.1;
            }
        }
    }
}

pub(super) fn workspace(x: &Array) -> usize {
    Spans::of(x).tasks() * (4 * x.width() + 1)
}
