//! On the CPU, as products whose patches are gathered a tile at a time.

use super::cpu_operands::{Axis, Filters, Patches};
use super::{Conv, ConvInputGradient, ConvWeightGradient};
use crate::backend::cpu::dense::Dense;
use crate::backend::cpu::tile::Tiling;
use crate::backend::cpu::{Machine, micro, vectorised};
use crate::backend::{Array, CpuForm, Window};

/// For the passes that read filters: how `out` is tiled, and the size of the packed filters.
fn layout(cpu: Machine, weight: &Array, out: &Array, positions: usize) -> (Tiling, usize) {
    let depth = weight.len() / out.width();
    let packed = depth * out.width().next_multiple_of(micro::panel_width(cpu.level));
    (Tiling::new(cpu, [positions, out.width(), depth], [192, 512]), packed.next_multiple_of(16))
}

fn workspace(cpu: Machine, weight: &Array, out: &Array) -> usize {
    let (tiling, packed) = layout(cpu, weight, out, out.height());
    packed + tiling.workspace(cpu)
}

fn forward_axes(window: Window, x: &Array) -> [Axis; 2] {
    [1, 2].map(|axis| Axis::forward(window, x.dims()[axis]))
}

impl CpuForm for Conv<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        workspace(cpu, self.weight, self.y)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { window, x, weight, y } = *self;
        let (tiling, packed) = layout(cpu, weight, y, y.height());
        let (panels, scratch) = scratch.split_at_mut(packed);
        let patches = Patches::new(cpu, x, forward_axes(window, x), false);
        let cells: Vec<usize> = (0..window.size * window.size).collect();
        let filters = Filters::pack(
            cpu,
            weight,
            [y.width(), x.width()],
            [patches.depth(), cells.len()],
            &cells,
            panels,
        );
        let out = cpu.view(y);
        let width = y.width();
        let sink = |row: usize, column: usize, values: &mut [f32]| {
            // SAFETY: no element reaches a sink twice, and the operands lie elsewhere.
            unsafe { out.write(row * width + column, values) };
        };
        tiling.run(cpu, (&patches, &filters), patches.depth(), scratch, &sink);
    }
}

impl CpuForm for ConvInputGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        workspace(cpu, self.weight, self.dx)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { window, dy, weight, dx, accumulate } = *self;
        let out = cpu.view(dx);
        let channels = dx.width();
        let area = window.size * window.size;
        let images = dx.dims()[0];
        let height = dx.dims()[1];
        let width = dx.dims()[2];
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
            let (tiling, packed) = layout(cpu, weight, dx, images * down.positions * across.positions);
            let (panels, scratch) = scratch.split_at_mut(packed);
            let patches = Patches::new(cpu, dy, [down, across], false);
            let filters =
                Filters::pack(cpu, weight, [channels, dy.width()], [area, channels * area], &cells, panels);
            let sink = |position: usize, channel: usize, values: &mut [f32]| {
                let [image, row, column] = patches.locate(position);
                let pixel =
                    (image * height + top + row * window.stride) * width + left + column * window.stride;
                vectorised!(cpu.level, {
                    // SAFETY: no element reaches a sink twice, and each position has a pixel of its own.
                    unsafe { out.put(pixel * channels + channel, values, accumulate) };
                });
            };
            tiling.run(cpu, (&patches, &filters), patches.depth(), scratch, &sink);
        }
    }
}

/// The weight gradient is small and its sum long, so threads also share out the sum.
/// Gives the tiling of `[tap and channel, filter]`, and how many parts the sum has.
fn weight_layout(cpu: Machine, dy: &Array, dweight: &Array) -> (Tiling, usize) {
    let tiling = Tiling::shared_by(cpu, 1, [dweight.len() / dy.width(), dy.width(), dy.height()], [576, 256]);
    let enough = |parts: &usize| {
        (tiling.count() * parts).is_multiple_of(cpu.threads) || tiling.count() * parts >= 4 * cpu.threads
    };
    (tiling, (1..cpu.threads).find(enough).unwrap_or(cpu.threads))
}

impl CpuForm for ConvWeightGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        let Self { dy, dweight, .. } = *self;
        let (tiling, parts) = weight_layout(cpu, dy, dweight);
        (parts * dweight.len()).next_multiple_of(16) + tiling.workspace(cpu)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { window, x, dy, dweight } = *self;
        let (tiling, parts) = weight_layout(cpu, dy, dweight);
        let size = dweight.len();
        let filters = dy.width();
        let positions = dy.height();
        let (partial, scratch) = scratch.split_at_mut((parts * size).next_multiple_of(16));
        let patches = Patches::new(cpu, x, forward_axes(window, x), true);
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
            tiling.tile(cpu, (&patches, &gradient), tile, depth, buffers, &sink);
        });

        // From [part, tap, channel, filter] to [filter, channel, tap], a cache line of filters at a time.
        const GROUP: usize = 16;
        let out = cpu.view(dweight);
        let depth = patches.depth();
        let channels = x.width();
        let taps = window.size * window.size;
        cpu.ranges(filters.div_ceil(GROUP), GROUP * depth, &|groups| {
            for first in groups.map(|group| group * GROUP) {
                let count = GROUP.min(filters - first);
                // SAFETY: these filters are the task's own.
                let to = unsafe { out.slice_mut::<f32>(first * depth, count * depth) };
                for sums in partial.chunks_exact(size).take(parts) {
                    for (channel, tap) in
                        (0..channels).flat_map(|channel| (0..taps).map(move |tap| (channel, tap)))
                    {
                        let from = &sums[(tap * channels + channel) * filters + first..][..count];
                        from.iter()
                            .enumerate()
                            .for_each(|(o, sum)| to[o * depth + channel * taps + tap] += sum);
                    }
                }
            }
        });
    }
}
