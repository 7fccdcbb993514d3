//! On the CPU: by Winograd's method or by lines where one pays, and else as products of patches, a tile at a time.

use super::cpu_filters::FilterProduct;
use super::cpu_lines::Lines;
use super::cpu_operands::{Axis, Patches, image_dims};
use super::winograd::{self, Correlation, WeightGradient};
use super::{Conv, ConvInputGradient, ConvWeightGradient};
use crate::backend::cpu::dense::Dense;
use crate::backend::cpu::tile::{Left, Tiling};
use crate::backend::cpu::{CpuForm, Machine, math, pairs, transpose, vectorised};
use crate::backend::{Array, Window, Work};

fn forward_axes(window: Window, x: &Array) -> [Axis; 2] {
    [1, 2].map(|axis| Axis::forward(window, x.dims()[axis]))
}

/// Whether a pass from `from` to `to` goes by Winograd's method.
fn is_winograd(window: Window, from: &Array, to: &Array) -> bool {
    window.size == 3 && window.stride == 1 && winograd::pays(image_dims(to), from.width())
}

/// Whether a pass may go by that method at all, with activations like these.
fn allows_winograd(cpu: Machine, like: &Array) -> bool {
    !pairs::outrun_f32(cpu.level, like.dtype())
}

fn pass_work(work: Work, is_winograd: bool, from: &Array, to: &Array) -> Work {
    let shortcut = is_winograd.then(|| winograd::flops(image_dims(to), from.width()));
    Work { shortcut, ..work.tiled(to.dtype()) }
}

impl Conv<'_> {
    fn direct(&self) -> FilterProduct<'_> {
        FilterProduct { weight: self.weight, out: self.y, is_reversed: false }
    }

    fn winograd(&self) -> Option<Correlation<'_>> {
        let Self { window, x, weight, y } = *self;
        let filters = winograd::Filters::AsStored;
        let pass =
            Correlation { from: x, padding: window.padding, weight, filters, to: y, accumulate: false };
        is_winograd(window, x, y).then_some(pass)
    }
}

impl CpuForm for Conv<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        // A smaller batch may go the other way.
        let by_points = self.winograd().map_or(0, |pass| pass.workspace(cpu));
        let by_lines = Lines::new(self.window, self.x, self.y).map_or(0, |lines| lines.workspace(cpu));
        self.direct().workspace(cpu).max(by_points).max(by_lines)
    }

    fn cpu_work(&self, work: Work) -> Work {
        pass_work(work, self.winograd().is_some(), self.x, self.y)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        if let Some(pass) = self.winograd().filter(|_| allows_winograd(cpu, self.x)) {
            return pass.run(cpu, scratch);
        }
        let Self { window, x, weight, y } = *self;
        if let Some(lines) = Lines::new(window, x, y) {
            return lines.forward(cpu, [x, weight, y], scratch);
        }
        let patches = Patches::new(cpu, x, forward_axes(window, x), false);
        let cells: Vec<usize> = (0..window.size * window.size).collect();
        let out = cpu.view(y);
        let width = y.width();
        let sink = |row: usize, column: usize, values: &mut [f32]| {
            // SAFETY: no element reaches a sink twice, and the operands lie elsewhere.
            unsafe { out.write(row * width + column, values) };
        };
        self.direct().run(cpu, (&patches, y.height()), &cells, scratch, &sink);
    }
}

impl ConvInputGradient<'_> {
    fn direct(&self) -> FilterProduct<'_> {
        FilterProduct { weight: self.weight, out: self.dx, is_reversed: true }
    }

    fn winograd(&self) -> Option<Correlation<'_>> {
        let Self { window, dy, weight, dx, accumulate } = *self;
        let padding = 2_usize.checked_sub(window.padding)?;
        let filters = winograd::Filters::Reversed;
        let pass = Correlation { from: dy, padding, weight, filters, to: dx, accumulate };
        is_winograd(window, dy, dx).then_some(pass)
    }
}

impl CpuForm for ConvInputGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        self.direct().workspace(cpu).max(self.winograd().map_or(0, |pass| pass.workspace(cpu)))
    }

    fn cpu_work(&self, work: Work) -> Work {
        pass_work(work, self.winograd().is_some(), self.dy, self.dx)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        if let Some(pass) = self.winograd().filter(|_| allows_winograd(cpu, self.dy)) {
            return pass.run(cpu, scratch);
        }
        let Self { window, dy, dx, accumulate, .. } = *self;
        let out = cpu.view(dx);
        let [images, height, width, channels] = image_dims(dx);
        let [tops, lefts] = [height, width].map(|side| window.stride.min(side));
        for phase in 0..tops * lefts {
            let top = phase / lefts;
            let left = phase % lefts;
            let (down, rows) = Axis::backward(window, height, top);
            let (across, columns) = Axis::backward(window, width, left);
            let cells: Vec<usize> =
                rows.iter().flat_map(|row| columns.iter().map(move |c| row * window.size + c)).collect();
            if cells.is_empty() && accumulate {
                continue;
            }
            let patches = Patches::new(cpu, dy, [down, across], false);
            let sink = |position: usize, channel: usize, values: &mut [f32]| {
                let [image, row, column] = patches.locate(position);
                let pixel =
                    (image * height + top + row * window.stride) * width + left + column * window.stride;
                vectorised!(cpu.level, {
                    // SAFETY: no element reaches a sink twice, and each position has a pixel of its own.
                    unsafe { out.put(pixel * channels + channel, values, accumulate) };
                });
            };
            self.direct().run(
                cpu,
                (&patches, images * down.positions * across.positions),
                &cells,
                scratch,
                &sink,
            );
        }
    }
}

/// A weight gradient is small and its sum long, so threads also share out the sum.
/// Gives how many parts the sum has, if each has this many `tasks`.
fn parts(cpu: Machine, tasks: usize) -> usize {
    let enough =
        |parts: &usize| (tasks * parts).is_multiple_of(cpu.threads) || tasks * parts >= 4 * cpu.threads;
    (1..cpu.threads).find(enough).unwrap_or(cpu.threads)
}

impl CpuForm for ConvWeightGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        let tiling = self.tiling(cpu);
        let direct = self.partial_len(parts(cpu, tiling.count())) + tiling.workspace(cpu);
        let by_points = |pass: WeightGradient| {
            self.partial_len(parts(cpu, pass.blocks(cpu))) + cpu.threads * pass.thread_workspace(cpu)
        };
        let by_lines = |lines: Lines| self.partial_len(cpu.threads) + lines.workspace(cpu);
        direct.max(self.winograd().map_or(0, by_points)).max(self.lines().map_or(0, by_lines))
    }

    fn cpu_work(&self, work: Work) -> Work {
        pass_work(work, self.winograd().is_some_and(|pass| pass.is_accurate()), self.x, self.dy)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        /// Takes the number of parts, their sums, and scratch.
        type Fill<'a> = &'a dyn Fn(usize, &mut [f32], &mut [f32]);
        let mut sum = |tasks: usize, fill: Fill| {
            let parts = parts(cpu, tasks);
            let (partial, scratch) = scratch.split_at_mut(self.partial_len(parts));
            fill(parts, partial, scratch);
            self.add_parts(cpu, &partial[..parts * self.dweight.len()]);
        };
        if let Some(pass) = self.winograd().filter(|pass| pass.is_accurate() && allows_winograd(cpu, self.x))
        {
            sum(pass.blocks(cpu), &|parts, partial, scratch| pass.run(cpu, parts, partial, scratch));
        } else if let Some(lines) = self.lines() {
            let arrays = [self.x, self.dy];
            sum(1, &|parts, partial, scratch| lines.weight_gradient(cpu, arrays, parts, partial, scratch));
        } else {
            let tiles = self.tiling(cpu).count();
            sum(tiles, &|parts, partial, scratch| self.sum_patches(cpu, parts, partial, scratch));
        }
    }
}

impl ConvWeightGradient<'_> {
    fn winograd(&self) -> Option<WeightGradient<'_>> {
        let Self { window, x, dy, .. } = *self;
        is_winograd(window, x, dy).then_some(WeightGradient { x, padding: window.padding, dy })
    }

    fn lines(&self) -> Option<Lines> {
        Lines::new(self.window, self.x, self.dy)
    }

    /// Of `[tap and channel, filter]`.
    fn tiling(&self, cpu: Machine) -> Tiling {
        let Self { dy, dweight, .. } = *self;
        let sizes = [dweight.len() / dy.width(), dy.width(), dy.height()];
        Tiling::shared_by(cpu, 1, dy.dtype(), sizes, [576, 256])
    }

    fn partial_len(&self, parts: usize) -> usize {
        (parts * self.dweight.len()).next_multiple_of(16)
    }

    /// Fills `partial`, `[part, tap, channel, filter]`, with the sums over `parts` shares of the positions.
    fn sum_patches(&self, cpu: Machine, parts: usize, partial: &mut [f32], scratch: &mut [f32]) {
        let Self { window, x, dy, dweight } = *self;
        let tiling = self.tiling(cpu);
        let size = dweight.len();
        let filters = dy.width();
        let positions = dy.height();
        let patches: &dyn Left = match window {
            Window { size: 1, stride: 1, padding: 0 } => &Dense::new(cpu, x.matrix().t()),
            _ => &Patches::new(cpu, x, forward_axes(window, x), true),
        };
        let gradient = Dense::new(cpu, dy.matrix());
        let shared = cpu.share(partial);
        cpu.tasks_with(scratch, tiling.thread_workspace(), parts * tiling.count(), &|buffers, task| {
            let part = task / tiling.count();
            let tile = task % tiling.count();
            let sink = |row: usize, column: usize, values: &mut [f32]| {
                // SAFETY: this tile of this part is the task's own.
                unsafe { shared.write(part * size + row * filters + column, values) };
            };
            let depth = positions * part / parts..positions * (part + 1) / parts;
            tiling.tile(cpu, &[(patches, &gradient, depth)], tile, buffers, &sink);
        });
    }

    fn add_parts(&self, cpu: Machine, partial: &[f32]) {
        let Self { window, x, dy, dweight } = *self;
        let size = dweight.len();
        let filters = dy.width();
        // From [part, tap, channel, filter] to [filter, channel, tap], for a group of filters and a stretch of each at a time.
        const GROUP: usize = 32;
        const STRETCH: usize = 128;
        let out = cpu.view(dweight);
        let depth = size / filters;
        let channels = x.width();
        let taps = window.size * window.size;
        cpu.ranges(filters.div_ceil(GROUP), GROUP * depth, &|groups| {
            let mut turned = [[0.0; STRETCH]; GROUP];
            for first in groups.map(|group| group * GROUP) {
                let count = GROUP.min(filters - first);
                // SAFETY: these filters are the task's own.
                let to = unsafe { out.slice_mut::<f32>(first * depth, count * depth) };
                for sums in partial.chunks_exact(size) {
                    for start in (0..depth).step_by(STRETCH) {
                        let len = STRETCH.min(depth - start);
                        // The last is repeated, to make whole eights.
                        let line = |at: usize| {
                            let at = (start + at).min(depth - 1);
                            &sums[(at % taps * channels + at / taps) * filters + first..][..count]
                        };
                        for at in (0..len).step_by(8) {
                            let eight = std::array::from_fn(|row| line(at + row));
                            transpose(cpu.level, eight, &mut turned.as_flattened_mut()[at..], STRETCH);
                        }
                        vectorised!(cpu.level, {
                            for (to, turned) in to.chunks_exact_mut(depth).zip(&turned) {
                                math::add(&mut to[start..], &turned[..len]);
                            }
                        });
                    }
                }
            }
        });
    }
}
