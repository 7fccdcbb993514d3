//! The CPU's loops run over *spans* of several whole rows, with each channel's constants repeated to
//! match, so that they fill registers however few the channels. A loop goes down one register's column of a few spans,
//! so its constants and sums stay in registers too.

use std::marker::PhantomData;
use std::ops::Range;

use crate::backend::Array;
use crate::backend::cpu::{
    ArrayView, Held, Lanes, Level, Machine, Register, as_doubles, in_registers, vectorised,
};

/// The most elements in a span of several rows.
const WIDTH: usize = 256;

/// Spans that are summed in f32 before the sums move to f64.
const GROUP: usize = 32;

/// Spans that a loop writes at a time, few enough that all its arrays' fit the nearest cache.
const WRITTEN: usize = 8;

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

    /// `spans`, at most `most` at a time. A short last one is on its own.
    fn blocks(self, spans: Range<usize>, most: usize) -> impl Iterator<Item = Block> {
        let Self { width, total, .. } = self;
        let end = spans.end.min(total / width);
        let whole = (spans.start..end).step_by(most).map(move |first| Block {
            start: first * width,
            rows: most.min(end - first),
            width,
        });
        whole.chain((end < spans.end).then_some(Block { start: end * width, rows: 1, width: total % width }))
    }

    /// Runs a `kernel` that writes, on all cores.
    pub(super) fn map<T: Held>(self, cpu: Machine, kernel: &impl Kernel<0>) {
        cpu.ranges(self.count(), self.width, &|spans| {
            for block in self.blocks(spans, WRITTEN) {
                block.run::<T, 0>(cpu.level, kernel, []);
            }
        });
    }

    pub(super) fn repeat(self, value: impl Fn(usize) -> f32) -> Vec<f32> {
        (0..self.channels).map(value).collect::<Vec<_>>().repeat(self.width / self.channels)
    }

    /// Adds to the f64 `[2,C]` `sums` the `terms` of what `kernel` gives for each column, and of its number of rows.
    pub(super) fn reduce<T: Held, const N: usize>(
        self,
        cpu: Machine,
        (sums, scratch): (&Array, &mut [f32]),
        kernel: &impl Kernel<N>,
        terms: impl Fn([f64; N], f64) -> [f64; 2] + Sync,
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
            let (first, second) = mine.split_at_mut(self.channels);
            let mut results: [_; N] = std::array::from_fn(|_| vec![0.0; self.width]);
            for block in self.blocks(count * task / tasks..count * (task + 1) / tasks, GROUP) {
                block.run::<T, N>(cpu.level, kernel, results.each_mut().map(Vec::as_mut_slice));
                for row in (0..block.width).step_by(self.channels) {
                    let results = results.each_ref().map(|results| &results[row..][..self.channels]);
                    vectorised!(cpu.level, { fold(results, block.rows, &terms, first, second) });
                }
            }
        });
        // SAFETY: the tasks are done, and the contract lets no other operand overlap the sums.
        let sums = unsafe { cpu.view(sums).all_mut::<f64>() };
        for partial in scratch.chunks_exact_mut(piece).take(tasks) {
            sums.iter_mut().zip(as_doubles(partial)).for_each(|(sum, part)| *sum += *part);
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "this form vectorises")]
fn fold<const N: usize>(
    results: [&[f32]; N],
    rows: usize,
    terms: &impl Fn([f64; N], f64) -> [f64; 2],
    first: &mut [f64],
    second: &mut [f64],
) {
    assert!(results.iter().all(|results| results.len() == first.len()) && second.len() == first.len());
    for channel in 0..first.len() {
        let mut own = [0.0; N];
        for index in 0..N {
            own[index] = f64::from(results[index][channel]);
        }
        let terms = terms(own, rows as f64);
        first[channel] += terms[0];
        second[channel] += terms[1];
    }
}

/// The loop down a column, which gives `N` results for it.
pub(super) trait Kernel<const N: usize>: Sync {
    fn run<T: Held, V: Register>(&self, column: Column<V>) -> [Lanes<V>; N];
}

/// Spans that follow each other.
#[derive(Clone, Copy)]
struct Block {
    start: usize,
    rows: usize,
    width: usize,
}

impl Block {
    fn run<T: Held, const N: usize>(
        self,
        level: Level,
        kernel: &impl Kernel<N>,
        mut results: [&mut [f32]; N],
    ) {
        // SAFETY: the register is the level's, and every processor has an f32.
        unsafe {
            let done = in_registers!(level, |V| { self.columns::<T, V, N>(0, kernel, &mut results) });
            self.columns::<T, f32, N>(done, kernel, &mut results);
        }
    }

    /// Takes the whole registers from `first` on, and says where they end.
    ///
    /// # Safety
    /// The processor must have `V`.
    #[inline(always)]
    unsafe fn columns<T: Held, V: Register, const N: usize>(
        self,
        mut first: usize,
        kernel: &impl Kernel<N>,
        results: &mut [&mut [f32]; N],
    ) -> usize {
        while first + Lanes::<V>::LEN <= self.width {
            let each = kernel.run::<T, V>(Column { block: self, first, register: PhantomData });
            for (lanes, results) in each.iter().zip(&mut *results) {
                // SAFETY: the slice is one register.
                unsafe { lanes.store(results[first..][..Lanes::<V>::LEN].as_mut_ptr()) };
            }
            first += Lanes::<V>::LEN;
        }
        first
    }
}

/// One register of each span of a block. The processor has that register, and one task alone has the column.
#[derive(Clone, Copy)]
pub(super) struct Column<V> {
    block: Block,
    first: usize,
    register: PhantomData<V>,
}

// SAFETY, throughout: see the type, and each slice is one register.
impl<V: Register> Column<V> {
    #[inline(always)]
    pub(super) fn rows(self) -> Range<usize> {
        0..self.block.rows
    }

    #[inline(always)]
    pub(super) fn splat(self, value: f32) -> Lanes<V> {
        unsafe { Lanes::splat(value) }
    }

    /// Its own of what [`Spans::repeat`] gave.
    #[inline(always)]
    pub(super) fn constant(self, values: &[f32]) -> Lanes<V> {
        unsafe { Lanes::load(values[self.first..][..Lanes::<V>::LEN].as_ptr()) }
    }

    /// Where a row starts. It also asks for as much of the next block, in the order of memory.
    #[inline(always)]
    fn visit<T>(self, array: ArrayView, row: usize, is_written: bool) -> usize {
        let Block { start, rows, width } = self.block;
        array.prefetch_one::<T>(start + rows * (width + self.first) + row * Lanes::<V>::LEN, is_written);
        start + row * width + self.first
    }

    #[inline(always)]
    pub(super) fn read<T: Held>(self, array: ArrayView, row: usize) -> Lanes<V> {
        unsafe { Lanes::load(array.slice::<T>(self.visit::<T>(array, row, false), Lanes::<V>::LEN).as_ptr()) }
    }

    #[inline(always)]
    pub(super) fn write<T: Held>(self, array: ArrayView, row: usize, lanes: Lanes<V>) {
        unsafe {
            lanes.store(array.slice_mut::<T>(self.visit::<T>(array, row, true), Lanes::<V>::LEN).as_mut_ptr())
        }
    }
}

pub(super) fn workspace(x: &Array) -> usize {
    Spans::of(x).tasks() * (4 * x.width() + 1)
}
