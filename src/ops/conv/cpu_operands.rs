//! A convolution's images, as the left operand of a product on the CPU.

use std::ops::Range;

use crate::backend::cpu::micro::{LeftBlock, SKEW};
use crate::backend::cpu::tile::{Buffers, Left};
use crate::backend::cpu::{ArrayView, Level, Machine, Region, pairs};
use crate::backend::{Array, Window};

pub(super) fn image_dims(images: &Array) -> [usize; 4] {
    std::array::from_fn(|axis| images.dims()[axis])
}

/// How a window moves along one axis: position `i` covers `taps` cells from `origin + i * stride`.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    length: usize,
    pub positions: usize,
    stride: usize,
    origin: isize,
    taps: usize,
}

impl Axis {
    pub(super) fn forward(window: Window, length: usize) -> Self {
        let positions = window.positions(length);
        let origin = -(window.padding as isize);
        Self { length, positions, stride: window.stride, origin, taps: window.size }
    }

    /// The input cells `phase, phase + stride, ...` all hear from the same taps, so their gradient is
    /// a convolution of `dy` with stride 1. Gives its axis, and the filter cell behind each of its taps.
    pub(super) fn backward(window: Window, input: usize, phase: usize) -> (Self, Vec<usize>) {
        let Window { size, stride, padding } = window;
        let cells: Vec<usize> = ((phase + padding) % stride..size).step_by(stride).rev().collect();
        let axis = Self {
            length: window.positions(input),
            positions: input.saturating_sub(phase).div_ceil(stride),
            stride: 1,
            origin: ((phase + padding) / stride + 1) as isize - cells.len() as isize,
            taps: cells.len(),
        };
        (axis, cells)
    }

    fn start(&self, position: usize) -> isize {
        self.origin + (position * self.stride) as isize
    }
}

/// The matrix with a row for each window position, and a column for each (tap row, tap column, channel).
pub(super) struct Patches<'call> {
    images: ArrayView<'call>,
    channels: usize,
    down: Axis,
    across: Axis,
    /// Whether the product wants that matrix's transpose.
    transposed: bool,
}

impl<'call> Patches<'call> {
    pub(super) fn new(
        cpu: Machine<'call>,
        images: &'call Array,
        [down, across]: [Axis; 2],
        transposed: bool,
    ) -> Self {
        Self { images: cpu.view(images), channels: images.width(), down, across, transposed }
    }

    pub(super) fn depth(&self) -> usize {
        self.down.taps * self.across.taps * self.channels
    }

    /// A position's image, row and column.
    pub(super) fn locate(&self, position: usize) -> [usize; 3] {
        let line = position / self.across.positions;
        [line / self.down.positions, line % self.down.positions, position % self.across.positions]
    }
}

impl Patches<'_> {
    /// Copies `wanted` of one row of taps, for the windows at these `columns` of one line of an image.
    fn copy_taps(
        &self,
        line: usize,
        columns: Range<usize>,
        wanted: Range<usize>,
        (to, stride): (&mut [f32], usize),
    ) {
        let len = wanted.len() as isize;
        let line_len = self.across.length * self.channels;
        let step = self.across.stride * self.channels;
        let start =
            |column: usize| self.across.start(column) * self.channels as isize + wanted.start as isize;
        let is_inside = |&column: &usize| start(column) >= 0 && start(column) + len <= line_len as isize;
        let first = columns.clone().find(is_inside).unwrap_or(columns.end);
        let end = (first..columns.end).rfind(is_inside).map_or(first, |last| last + 1);
        if first < end {
            let from = (line * line_len + start(first) as usize, step);
            let to = (&mut to[(first - columns.start) * stride..], stride);
            self.images.read_runs(from, [end - first, wanted.len()], to);
        }
        for column in (columns.start..first).chain(end..columns.end) {
            let to = &mut to[(column - columns.start) * stride..][..wanted.len()];
            to.fill(0.0);
            let inside = (-start(column)).max(0)..(line_len as isize - start(column)).min(len);
            if !inside.is_empty() {
                let from = line * line_len + (start(column) + inside.start) as usize;
                self.images.read_into(from, &mut to[inside.start as usize..inside.end as usize]);
            }
        }
    }
}

/// Patches that are filled together, few enough to stay in the nearest cache from one row of taps to the next.
const TOGETHER: usize = 24;

impl Patches<'_> {
    fn copy<'a>(&self, rows: Range<usize>, depth: Range<usize>, buffer: &'a mut [f32]) -> LeftBlock<'a> {
        let (positions, elements) = if self.transposed { (depth, rows) } else { (rows, depth) };
        let stride = elements.len() + SKEW;
        // One row of taps is one stretch of memory, since channels come last.
        let run = self.across.taps * self.channels;
        let mut position = positions.start;
        while position < positions.end {
            let [image, row, column] = self.locate(position);
            let columns = column..self.across.positions.min(column + TOGETHER.min(positions.end - position));
            for tap in elements.start / run..elements.end.div_ceil(run) {
                let first = elements.start.max(tap * run);
                let wanted = first - tap * run..run.min(elements.end - tap * run);
                let to = &mut buffer[(position - positions.start) * stride + first - elements.start..];
                let y = self.down.start(row) + tap as isize;
                if (0..self.down.length as isize).contains(&y) {
                    let line = image * self.down.length + y as usize;
                    self.copy_taps(line, columns.clone(), wanted, (to, stride));
                } else {
                    to.chunks_mut(stride)
                        .take(columns.len())
                        .for_each(|patch| patch[..wanted.len()].fill(0.0));
                }
            }
            position += columns.len();
        }
        let (row_stride, depth_stride) = if self.transposed { (1, stride) } else { (stride, 1) };
        LeftBlock { values: buffer, row_stride, depth_stride }
    }
}

impl Left for Patches<'_> {
    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, buffer: &'a mut [f32]) -> LeftBlock<'a> {
        self.copy(rows, depth, buffer)
    }

    fn paired_block<'a>(
        &'a self,
        level: Level,
        rows: Range<usize>,
        depth: Range<usize>,
        (wide, buffer): Buffers<'_, 'a>,
    ) -> LeftBlock<'a> {
        let are_whole =
            !self.transposed && [self.channels, depth.start, depth.end].iter().all(|n| n.is_multiple_of(2));
        let Some(images) = self.images.pairs().filter(|_| are_whole) else {
            let sizes = [rows.len(), depth.len()];
            return pairs::left(level, self.copy(rows, depth, wide), sizes, buffer);
        };
        // Neighbouring channels are pairs as they are stored.
        Self { images, channels: self.channels / 2, ..*self }.copy(
            rows,
            depth.start / 2..depth.end / 2,
            buffer,
        )
    }

    /// The lines under its middle row of taps.
    fn block_source(&self, rows: Range<usize>, depth: Range<usize>) -> Region {
        let (positions, elements) = if self.transposed { (depth, rows) } else { (rows, depth) };
        if positions.is_empty() || elements.is_empty() {
            return Region::default();
        }
        let tap = (elements.start + elements.len() / 2) / (self.across.taps * self.channels);
        let [first, last] = [positions.start, positions.end - 1].map(|position| {
            let [image, row, _] = self.locate(position);
            image * self.down.length + (self.down.start(row) + tap as isize).max(0) as usize
        });
        let line = self.across.length * self.channels;
        let lines = last.saturating_sub(first) / self.down.stride + 1;
        self.images.region((first * line, self.down.stride * line), [lines, line])
    }
}
