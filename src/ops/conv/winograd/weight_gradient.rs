//! The filters' gradient: summed over the tiles at each point, and then taken back to the nine taps.

use std::ops::Range;

use super::points::{Points, Rectangle};
use super::tiles::{Grid, Role, Tiles};
use super::transform::ToFilter;
use super::{Method, TAPS};
use crate::backend::Array;
use crate::backend::cpu::micro::{LeftBlock, Pass, SKEW, STRIP, multiply_rows};
use crate::backend::cpu::{Machine, cut};

/// The sums are f32, and a longer one would lose too much.
const MOST_TILES: usize = 1 << 16;
/// A task's channels and filters, and the tiles or pairs of them that it adds at a time.
const BLOCK: usize = 128;
const TILES: usize = 48;

pub(in crate::ops::conv) struct WeightGradient<'a> {
    pub x: &'a Array,
    pub padding: usize,
    pub dy: &'a Array,
}

/// A task's buffers, each as the stride between two of its points.
#[derive(Clone, Copy)]
struct GradientSizes {
    method: Method,
    channels: usize,
    filters: usize,
    rows: usize,
    inputs: usize,
    gradients: usize,
    sums: usize,
}

impl WeightGradient<'_> {
    fn sizes(&self, cpu: Machine) -> GradientSizes {
        let block = (BLOCK / cpu.crowding()).next_multiple_of(STRIP);
        let channels = block.min(self.x.width());
        let filters = block.min(self.dy.width());
        let rows = TILES / cpu.crowding();
        GradientSizes {
            method: Method::of(cpu.level, self.x.dtype(), [self.x.width(), self.dy.width()]),
            channels,
            filters,
            rows,
            inputs: rows * channels + SKEW,
            gradients: rows * filters + SKEW,
            sums: channels * filters + SKEW,
        }
    }

    pub(in crate::ops::conv) fn is_accurate(&self) -> bool {
        Grid::over(self.dy, Method::Square).count() <= MOST_TILES
    }

    /// How many tasks there are for each part of the sum.
    pub(in crate::ops::conv) fn blocks(&self, cpu: Machine) -> usize {
        let GradientSizes { channels, filters, .. } = self.sizes(cpu);
        self.x.width().div_ceil(channels) * self.dy.width().div_ceil(filters)
    }

    pub(in crate::ops::conv) fn thread_workspace(&self, cpu: Machine) -> usize {
        let GradientSizes { method, inputs, gradients, sums, .. } = self.sizes(cpu);
        method.points() * (inputs + gradients + sums)
    }

    /// Fills `partial`, `[part, tap, channel, filter]`, with the sums over `parts` shares of the tiles.
    pub(in crate::ops::conv) fn run(
        &self,
        cpu: Machine,
        parts: usize,
        partial: &mut [f32],
        scratch: &mut [f32],
    ) {
        let sizes = self.sizes(cpu);
        let grid = Grid::over(self.dy, sizes.method);
        let count = grid.count().div_ceil(sizes.method.together());
        let x = &Tiles::new(cpu, self.x, Role::Inputs, grid, self.padding);
        let dy = &Tiles::new(cpu, self.dy, Role::Outputs, grid, 0);
        let area = x.channels * dy.channels;
        let across = dy.channels.div_ceil(sizes.filters);
        let blocks = self.blocks(cpu);
        let shared = cpu.share(partial);
        cpu.tasks_with(scratch, self.thread_workspace(cpu), parts * blocks, &|buffers, task| {
            let part = task / blocks;
            let span = |index: usize, size: usize, end: usize| index * size..end.min((index + 1) * size);
            let channels = span(task % blocks / across, sizes.channels, x.channels);
            let filters = span(task % across, sizes.filters, dy.channels);
            let (sums, buffers) = buffers.split_at_mut(sizes.method.points() * sizes.sums);
            let rows = count * part / parts..count * (part + 1) / parts;
            sizes.sum(cpu, [x, dy], [rows, channels.clone(), filters.clone()], sums, buffers);
            let sums = cpu.share(sums);
            for (row, channel) in channels.enumerate() {
                let points =
                    Points::new(sizes.method, sums, (row * sizes.filters, sizes.sums), filters.len());
                let start = part * TAPS * area + channel * dy.channels + filters.start;
                let taps = Rectangle::of_taps(shared, (start, area), filters.len());
                // SAFETY: this block of this part is the task's own.
                unsafe { points.put::<ToFilter, f32>(taps, false) };
            }
        });
    }
}

impl GradientSizes {
    /// Sets `sums`, `[point, channel, filter]`, to the sum over these `rows`: tiles, or pairs of them.
    fn sum(
        self,
        cpu: Machine,
        [x, dy]: [&Tiles; 2],
        [rows, channels, filters]: [Range<usize>; 3],
        sums: &mut [f32],
        mut buffers: &mut [f32],
    ) {
        let [inputs, gradients] =
            cut(&mut buffers, [self.inputs, self.gradients].map(|len| self.method.points() * len));
        sums.fill(0.0);
        let is_paired = self.method == Method::Paired;
        let together = self.method.together();
        for first in rows.clone().step_by(self.rows) {
            let depth = self.rows.min(rows.end - first);
            let sides = [
                (x, cpu.share(inputs), &channels, [self.channels, self.inputs]),
                (dy, cpu.share(gradients), &filters, [self.filters, self.gradients]),
            ];
            for (images, buffer, own, [row_stride, point_stride]) in sides {
                for row in 0..depth {
                    let points =
                        Points::new(self.method, buffer, (row * row_stride, point_stride), own.len());
                    let tile = (first + row) * together;
                    // SAFETY: the points are this thread's.
                    unsafe {
                        images.put_points([[tile, own.start], [tile + together - 1, own.start]], points)
                    };
                }
            }
            let next = (first + self.rows) * together..(first + 2 * self.rows) * together;
            let regions = [x.region(next.clone(), channels.clone()), dy.region(next, filters.clone())];
            for point in 0..self.method.points() {
                let ahead = &regions.map(|region| region.share(point, self.method.points()));
                let values = &inputs[point * self.inputs..];
                multiply_rows(
                    cpu.level,
                    LeftBlock { values, row_stride: 1, depth_stride: self.channels },
                    [channels.len(), filters.len(), depth],
                    (&gradients[point * self.gradients..], self.filters),
                    (&mut sums[point * self.sums..], self.filters),
                    Pass { is_paired, ahead, ..Pass::new(true) },
                );
            }
        }
    }
}
