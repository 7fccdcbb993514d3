//! The filters' gradient: summed over the tiles at each point, and then taken back to the nine taps.

use std::ops::Range;

use super::tiles::{Grid, Pixels, Tiles};
use super::transform::{Halfway, points_to_filter, square};
use super::{POINTS, TAPS};
use crate::backend::Array;
use crate::backend::cpu::micro::{LeftBlock, Pass, SKEW, STRIP, multiply_rows};
use crate::backend::cpu::{Machine, vectorised};

/// The sums are f32, and a longer one would lose too much.
const MOST_TILES: usize = 1 << 16;
/// A task's channels and filters, and the tiles that it adds at a time.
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
            channels,
            filters,
            rows,
            inputs: rows * channels + SKEW,
            gradients: rows * filters + SKEW,
            sums: channels * filters + SKEW,
        }
    }

    pub(in crate::ops::conv) fn is_accurate(&self) -> bool {
        Grid::over(self.dy).count() <= MOST_TILES
    }

    /// How many tasks there are for each part of the sum.
    pub(in crate::ops::conv) fn blocks(&self, cpu: Machine) -> usize {
        let GradientSizes { channels, filters, .. } = self.sizes(cpu);
        self.x.width().div_ceil(channels) * self.dy.width().div_ceil(filters)
    }

    pub(in crate::ops::conv) fn thread_workspace(&self, cpu: Machine) -> usize {
        let GradientSizes { inputs, gradients, sums, .. } = self.sizes(cpu);
        POINTS * (inputs + gradients + sums)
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
        let grid = Grid::over(self.dy);
        let count = grid.count();
        let x = &Tiles::new(cpu, self.x, grid, self.padding);
        let dy = &Tiles::new(cpu, self.dy, grid, 0);
        let area = x.channels * dy.channels;
        let across = dy.channels.div_ceil(sizes.filters);
        let blocks = self.blocks(cpu);
        let shared = cpu.share(partial);
        cpu.tasks_with(scratch, self.thread_workspace(cpu), parts * blocks, &|buffers, task| {
            let part = task / blocks;
            let span = |index: usize, size: usize, end: usize| index * size..end.min((index + 1) * size);
            let channels = span(task % blocks / across, sizes.channels, x.channels);
            let filters = span(task % across, sizes.filters, dy.channels);
            let (sums, buffers) = buffers.split_at_mut(POINTS * sizes.sums);
            let tiles = count * part / parts..count * (part + 1) / parts;
            sizes.sum(cpu, [x, dy], [tiles, channels.clone(), filters.clone()], sums, buffers);
            let halfway = &mut Halfway::default();
            let mut taps = [[0.0; STRIP]; TAPS];
            vectorised!(cpu.level, {
                for (row, channel) in channels.enumerate() {
                    for lane in (0..filters.len()).step_by(STRIP) {
                        let points = (&sums[row * sizes.filters + lane..], sizes.sums);
                        square(points_to_filter, points, (taps.as_flattened_mut(), STRIP), halfway);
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
    /// Sets `sums`, `[point, channel, filter]`, to the sum over these tiles.
    fn sum(
        self,
        cpu: Machine,
        [x, dy]: [&Tiles; 2],
        [tiles, channels, filters]: [Range<usize>; 3],
        sums: &mut [f32],
        buffers: &mut [f32],
    ) {
        let (inputs, gradients) = buffers.split_at_mut(POINTS * self.inputs);
        let pixels = &mut Pixels::new();
        sums.fill(0.0);
        for first in tiles.clone().step_by(self.rows) {
            let rows = self.rows.min(tiles.end - first);
            for row in 0..rows {
                let points = (&mut inputs[row * self.channels..], self.inputs);
                x.inputs(first + row, channels.clone(), pixels, points);
                let points = (&mut gradients[row * self.filters..], self.gradients);
                dy.gradients(first + row, filters.clone(), pixels, points);
            }
            for point in 0..POINTS {
                let values = &inputs[point * self.inputs..];
                multiply_rows(
                    cpu.level,
                    LeftBlock { values, row_stride: 1, depth_stride: self.channels },
                    [channels.len(), filters.len(), rows],
                    (&gradients[point * self.gradients..], self.filters),
                    (&mut sums[point * self.sums..], self.filters),
                    Pass::new(true),
                );
            }
        }
    }
}
