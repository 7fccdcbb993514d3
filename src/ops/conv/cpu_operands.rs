//! A convolution's images and filters, as the operands of a product on the CPU.

use std::ops::Range;

use crate::backend::cpu::micro::LeftBlock;
use crate::backend::cpu::tile::{Left, Right, SKEW};
use crate::backend::cpu::{ArrayView, Machine, micro};
use crate::backend::{Array, Window};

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

impl Left for Patches<'_> {
    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, buffer: &'a mut [f32]) -> LeftBlock<'a> {
        let (positions, columns) = if self.transposed { (depth, rows) } else { (rows, depth) };
        let stride = columns.len() + SKEW;
        // One row of taps is one stretch of memory, since channels come last.
        let run = self.across.taps * self.channels;
        let line = (self.across.length * self.channels) as isize;
        let tap_rows = columns.start / run..columns.end.div_ceil(run);
        let [mut image, mut row, mut column] = self.locate(positions.start);
        for patch in buffer.chunks_mut(stride).take(positions.len()) {
            for tap in tap_rows.clone() {
                let wanted = columns.start.max(tap * run)..columns.end.min((tap + 1) * run);
                let to = &mut patch[wanted.start - columns.start..wanted.end - columns.start];
                let y = self.down.start(row) + tap as isize;
                let x =
                    self.across.start(column) * self.channels as isize + (wanted.start - tap * run) as isize;
                let inside = (-x).max(0)..(line - x).min(to.len() as isize);
                if y < 0 || y >= self.down.length as isize || inside.is_empty() {
                    to.fill(0.0);
                    continue;
                }
                if inside.len() < to.len() {
                    to.fill(0.0);
                }
                let from = ((image * self.down.length) as isize + y) * line + x + inside.start;
                self.images.read_into(from as usize, &mut to[inside.start as usize..inside.end as usize]);
            }
            column += 1;
            if column == self.across.positions {
                column = 0;
                row += 1;
                if row == self.down.positions {
                    row = 0;
                    image += 1;
                }
            }
        }
        let (row_stride, depth_stride) = if self.transposed { (1, stride) } else { (stride, 1) };
        LeftBlock { values: buffer, row_stride, depth_stride }
    }
}

/// Filters, rearranged once a call into whole panels: `[panel, tap, channel, panel_width]`.
pub(super) struct Filters<'scratch> {
    panels: &'scratch [f32],
    depth: usize,
    width: usize,
}

impl<'scratch> Filters<'scratch> {
    /// The weight for output column `o`, channel `c` and tap `t` is at `o * strides[0] + c * strides[1] + cells[t]`.
    pub(super) fn pack(
        cpu: Machine,
        weight: &Array,
        [columns, channels]: [usize; 2],
        strides: [usize; 2],
        cells: &[usize],
        panels: &'scratch mut [f32],
    ) -> Self {
        let weight = cpu.view(weight).all::<f32>();
        let width = micro::panel_width(cpu.level);
        let depth = cells.len() * channels;
        let shared = cpu.share(panels);
        cpu.ranges(columns.div_ceil(width), depth * width, &|range| {
            for panel in range {
                // SAFETY: this panel is the task's own.
                let packed = unsafe { shared.slice_mut::<f32>(panel * depth * width, depth * width) };
                let present = width.min(columns - panel * width);
                for channel in 0..channels {
                    for (tap, cell) in cells.iter().enumerate() {
                        let line = &mut packed[(tap * channels + channel) * width..][..width];
                        let from = &weight[panel * width * strides[0] + channel * strides[1] + cell..];
                        line[..present].iter_mut().enumerate().for_each(|(o, to)| *to = from[o * strides[0]]);
                        line[present..].fill(0.0);
                    }
                }
            }
        });
        Self { panels, depth, width }
    }
}

impl Right for Filters<'_> {
    fn panel<'a>(&'a self, column: usize, depth: Range<usize>, _: &'a mut [f32]) -> &'a [f32] {
        &self.panels[column * self.depth + depth.start * self.width..][..depth.len() * self.width]
    }
}
