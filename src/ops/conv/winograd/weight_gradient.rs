//! The filters' gradient: summed over the tiles at each point, and then taken back to the nine taps.

use std::ops::Range;

use super::tiles::{Grid, Role, Tiles};
use super::transform::{Halfway, from_strided, to_strided};
use super::{Method, TAPS};
use crate::backend::Array;
use crate::backend::cpu::micro::{LeftBlock, Pass, SKEW, STRIP, multiply_rows};
use crate::backend::cpu::{Level, Machine, cut, pairs, vectorised};

/// The sums are f32, and a longer one would lose too much.
const MOST_TILES: usize = 1 << 16;
/// A task's channels and filters, and the tiles or pairs of them that it adds at a time.
const BLOCK: usize = 128;
const TILES: usize = 48;
/// Channels whose points are held in f32 at a time, on their way to pairs.
const RUN: usize = 64;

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
        method.points() * (inputs + gradients + sums + 2 * RUN)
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
        let count = grid.count();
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
            let tiles = count * part / parts..count * (part + 1) / parts;
            sizes.sum(cpu, [x, dy], [tiles, channels.clone(), filters.clone()], sums, buffers);
            let halfway = &mut Halfway::default();
            let mut taps = [[0.0; STRIP]; TAPS];
            vectorised!(cpu.level, {
                for (row, channel) in channels.enumerate() {
                    for lane in (0..filters.len()).step_by(STRIP) {
                        let points = from_strided(&sums[row * sizes.filters + lane..], sizes.sums);
                        sizes.method.points_to_filter(
                            points,
                            to_strided(taps.as_flattened_mut(), STRIP),
                            halfway,
                        );
                        let start = part * TAPS * area + channel * dy.channels + filters.start + lane;
                        for (tap, values) in taps.iter().enumerate() {
                            // SAFETY: this block of this part is the task's own.
                            unsafe { shared.write(start + tap * area, values) };
                        }
                    }
                }
            });
        });
    }
}

impl GradientSizes {
    /// Writes a row at each of the `points`: one tile's `channels`, or two tiles' in pairs, by way of `wide`.
    fn fill(
        self,
        level: Level,
        images: &Tiles,
        [tiles, channels]: [Range<usize>; 2],
        (wide, halfway): (&mut [f32], &mut Halfway),
        (points, stride): (&mut [f32], usize),
    ) {
        if self.method == Method::Square {
            return images.put_points(tiles.start, channels, halfway, (points, stride));
        }
        if tiles.len() == 1 {
            wide.fill(0.0);
        }
        for first in channels.clone().step_by(RUN) {
            let len = RUN.min(channels.end - first);
            for (half, tile) in tiles.clone().enumerate() {
                images.put_points(tile, first..first + len, halfway, (&mut wide[half * RUN..], 2 * RUN));
            }
            let to = (&mut points[first - channels.start..], stride);
            pairs::pair_lines(level, (wide, RUN), [2 * self.method.points(), len], to);
        }
    }

    /// Sets `sums`, `[point, channel, filter]`, to the sum over these tiles.
    fn sum(
        self,
        cpu: Machine,
        [x, dy]: [&Tiles; 2],
        [tiles, channels, filters]: [Range<usize>; 3],
        sums: &mut [f32],
        mut buffers: &mut [f32],
    ) {
        let lengths = [2 * RUN, self.inputs, self.gradients].map(|len| self.method.points() * len);
        let [wide, inputs, gradients] = cut(&mut buffers, lengths);
        let halfway = &mut Halfway::default();
        sums.fill(0.0);
        let is_paired = self.method == Method::Paired;
        let together = self.method.together();
        for first in tiles.clone().step_by(self.rows * together) {
            let rows = self.rows.min((tiles.end - first).div_ceil(together));
            for row in 0..rows {
                let own = first + row * together..tiles.end.min(first + (row + 1) * together);
                let points = (&mut inputs[row * self.channels..], self.inputs);
                self.fill(cpu.level, x, [own.clone(), channels.clone()], (wide, halfway), points);
                let points = (&mut gradients[row * self.filters..], self.gradients);
                self.fill(cpu.level, dy, [own, filters.clone()], (wide, halfway), points);
            }
            let next = first + self.rows * together..first + 2 * self.rows * together;
            let regions = [x.region(next.clone(), channels.clone()), dy.region(next, filters.clone())];
            for point in 0..self.method.points() {
                let ahead = &regions.map(|region| region.share(point, self.method.points()));
                let values = &inputs[point * self.inputs..];
                multiply_rows(
                    cpu.level,
                    LeftBlock { values, row_stride: 1, depth_stride: self.channels },
                    [channels.len(), filters.len(), rows],
                    (&gradients[point * self.gradients..], self.filters),
                    (&mut sums[point * self.sums..], self.filters),
                    Pass { is_paired, ahead, ..Pass::new(true) },
                );
            }
        }
    }
}
