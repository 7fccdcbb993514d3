//! The processor as a kernel sees it: its arrays, and loops that run on all cores.

use std::marker::PhantomData;
use std::ops::Range;

use super::level::Level;
use super::view::ArrayView;
use crate::backend::array::Array;
use crate::sys::team;

/// Elements below which waking another thread costs more than it saves.
const GRAIN: usize = 32 << 10;

/// The processor, for the length of one call.
#[derive(Clone, Copy)]
pub(crate) struct Machine<'call> {
    pub level: Level,
    pub threads: usize,
    call: PhantomData<&'call ()>,
}

impl<'call> Machine<'call> {
    /// Lends `kernel` a machine. Neither it nor a view from it can be kept for longer.
    pub(super) fn lend<T>(level: Level, threads: usize, kernel: impl FnOnce(Machine<'_>) -> T) -> T {
        kernel(Machine { level, threads, call: PhantomData })
    }

    /// One of the call's operands.
    pub(crate) fn view(self, array: &'call Array) -> ArrayView<'call> {
        // SAFETY: `address` panics unless a call holds the array, and the call outlasts its machine.
        unsafe { ArrayView::of(array, self.level) }
    }

    pub(crate) fn views<const N: usize>(self, arrays: [&'call Array; N]) -> [ArrayView<'call>; N] {
        arrays.map(|array| self.view(array))
    }

    /// What each thread's buffers are divided by along a side, so that on many cores they do not fill the budget.
    pub(crate) fn crowding(self) -> usize {
        (self.threads / 4).isqrt().clamp(1, 4)
    }

    /// Scratch that several tasks write parts of.
    pub(crate) fn share(self, scratch: &mut [f32]) -> ArrayView<'_> {
        ArrayView::over(scratch, self.level)
    }

    /// Calls `body(task)` once for each task.
    pub(crate) fn tasks(self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        self.tasks_with(&mut [], 0, count, &|_, task| body(task));
    }

    /// Calls `body(buffer, task)` once for each task. Each thread has its own `len` elements of `scratch`.
    pub(crate) fn tasks_with(
        self,
        scratch: &mut [f32],
        len: usize,
        count: usize,
        body: &(dyn Fn(&mut [f32], usize) + Sync),
    ) {
        let shared = self.share(scratch);
        // SAFETY: a seat is one thread's, and so is its buffer.
        team::each_task(self.threads, count, &|seat, task| {
            body(unsafe { shared.slice_mut(seat * len, len) }, task)
        });
    }

    /// Calls `body(range)` on disjoint ranges that cover `0..count` items of `size` elements each.
    pub(crate) fn ranges(self, count: usize, size: usize, body: &(dyn Fn(Range<usize>) + Sync)) {
        self.ranges_with(&mut [], 0, count, size, &|_, range| body(range));
    }

    /// As [`Self::ranges`], with a buffer as in [`Self::tasks_with`].
    pub(crate) fn ranges_with(
        self,
        scratch: &mut [f32],
        len: usize,
        count: usize,
        size: usize,
        body: &(dyn Fn(&mut [f32], Range<usize>) + Sync),
    ) {
        let step = GRAIN.div_ceil(size.max(1)).max(count.div_ceil(8 * self.threads));
        self.tasks_with(scratch, len, count.div_ceil(step), &|buffer, task| {
            body(buffer, task * step..count.min((task + 1) * step))
        });
    }
}

/// Takes buffers of these lengths from the front of `scratch`.
pub(crate) fn cut<'a, const N: usize>(
    scratch: &mut &'a mut [f32],
    lengths: [usize; N],
) -> [&'a mut [f32]; N] {
    lengths.map(|len| scratch.split_off_mut(..len).expect("the workspace has every buffer"))
}
