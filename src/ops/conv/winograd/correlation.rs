//! The output and the input's gradient, which are the same sum with other filters.

use std::ops::Range;

use super::points::{Points, Rectangle};
use super::tiles::{Grid, Role, Tiles};
use super::transform::FromFilter;
use super::{Method, POINTS, TAPS};
use crate::backend::Array;
use crate::backend::cpu::micro::{LeftBlock, Pass, SKEW, multiply_rows};
use crate::backend::cpu::tile::DEPTH;
use crate::backend::cpu::{Machine, Region, transpose};

/// The points of the tiles that a task takes. At 64 channels they and the filters then fit a cache of 1 MiB.
const TASK_POINTS: usize = 24 * POINTS;
/// Output channels in a panel of transformed filters.
const PANEL: usize = 64;
/// The most elements of transformed filters that are held, unless one panel has more: 9 MiB.
const MOST_FILTERS: usize = POINTS << 16;

/// How a weight of `[O,C,3,3]` is read.
#[derive(Clone, Copy)]
pub(in crate::ops::conv) enum Filters {
    AsStored,
    /// From `O` channels to `C`, turned half way round.
    Reversed,
}

/// `to = from ⋆ weight`, or that added to it.
pub(in crate::ops::conv) struct Correlation<'a> {
    pub from: &'a Array,
    pub padding: usize,
    pub weight: &'a Array,
    pub filters: Filters,
    pub to: &'a Array,
    pub accumulate: bool,
}

/// The sizes of the buffers, in f32 elements.
#[derive(Clone, Copy)]
struct Blocking {
    method: Method,
    /// Input channels, or pairs of one from their first half and one from their second.
    depth: usize,
    /// Output channels whose filters are held at a time.
    columns: usize,
    /// Tiles that a task takes.
    rows: usize,
    /// Between two tiles at one point, and between two points.
    row_stride: usize,
    point_stride: usize,
    /// Between two points of the filters.
    filter_stride: usize,
}

impl Blocking {
    fn filters(self) -> usize {
        self.method.points() * self.filter_stride
    }

    /// Each point's product goes where the point before it had its input, so one spare place serves them all.
    fn thread(self) -> usize {
        (self.method.points() + 1) * self.point_stride
    }

    /// At each point, its inputs times its filters. The pixels `ahead` are prefetched meanwhile.
    fn multiply(
        self,
        cpu: Machine,
        [rows, columns]: [usize; 2],
        filters: &[f32],
        points: &mut [f32],
        ahead: [Region; 2],
    ) {
        let Blocking { method, depth, row_stride, point_stride, filter_stride, .. } = self;
        for point in 0..method.points() {
            let (sums, inputs) = points[point * point_stride..].split_at_mut(point_stride);
            let ahead = &ahead.map(|region| region.share(point, method.points()));
            for column in (0..columns).step_by(PANEL) {
                for start in (0..depth).step_by(DEPTH) {
                    let ahead: &[Region] = if column + start == 0 { ahead } else { &[] };
                    multiply_rows(
                        cpu.level,
                        LeftBlock { values: &inputs[start..], row_stride, depth_stride: 1 },
                        [rows, PANEL.min(columns - column), DEPTH.min(depth - start)],
                        (&filters[point * filter_stride + column * depth + start * PANEL..], PANEL),
                        (&mut sums[column..], row_stride),
                        Pass { is_paired: method == Method::Paired, ahead, ..Pass::new(start > 0) },
                    );
                }
            }
        }
    }
}

impl Correlation<'_> {
    fn sizes(&self, cpu: Machine) -> Blocking {
        let method = Method::of(cpu.level, self.from.dtype(), [self.from.width(), self.to.width()]);
        let depth = self.from.width() / method.together();
        let all = self.to.width().div_ceil(PANEL);
        let most = (MOST_FILTERS / method.points() / depth / PANEL).clamp(1, all);
        let panels = if method == Method::Paired { all.div_ceil(all.div_ceil(most)) } else { most };
        let columns = panels * PANEL;
        let rows = TASK_POINTS / method.points() / cpu.crowding();
        let row_stride = depth.max(columns) + SKEW;
        Blocking {
            method,
            depth,
            columns,
            rows,
            row_stride,
            point_stride: rows * row_stride + SKEW,
            filter_stride: columns * depth + SKEW,
        }
    }

    pub(in crate::ops::conv) fn workspace(&self, cpu: Machine) -> usize {
        let sizes = self.sizes(cpu);
        sizes.filters() + cpu.threads * sizes.thread()
    }

    pub(in crate::ops::conv) fn run(&self, cpu: Machine, scratch: &mut [f32]) {
        let sizes = self.sizes(cpu);
        let (filters, scratch) = scratch.split_at_mut(sizes.filters());
        let accumulate = self.accumulate;
        let grid = Grid::over(self.to, sizes.method);
        let from = Tiles::new(cpu, self.from, Role::Inputs, grid, self.padding);
        let to = Tiles::new(cpu, self.to, Role::Outputs, grid, 0);
        for first in (0..self.to.width()).step_by(sizes.columns) {
            let columns = first..self.to.width().min(first + sizes.columns);
            self.transform_filters(cpu, sizes, columns.clone(), filters);
            cpu.tasks_with(scratch, sizes.thread(), grid.count().div_ceil(sizes.rows), &|points, task| {
                let Blocking { method, depth, row_stride, point_stride, .. } = sizes;
                let tiles = task * sizes.rows..grid.count().min((task + 1) * sizes.rows);
                let own = cpu.share(points);
                for (row, tile) in tiles.clone().enumerate() {
                    let points =
                        Points::new(method, own, (point_stride + row * row_stride, point_stride), depth);
                    // SAFETY: the points are this thread's.
                    unsafe { from.put_points([[tile, 0], [tile, from.channels - depth]], points) };
                }
                let next = tiles.end..tiles.end + sizes.rows;
                let ahead = [from.region(next.clone(), 0..from.channels), to.region(next, columns.clone())];
                sizes.multiply(cpu, [tiles.len(), columns.len()], filters, points, ahead);
                let own = cpu.share(points);
                for (row, tile) in tiles.enumerate() {
                    let points = Points::new(method, own, (row * row_stride, point_stride), columns.len());
                    // SAFETY: these tiles are the task's own, and the input lies elsewhere.
                    unsafe { to.put_outputs(tile, first, points, accumulate) };
                }
            });
        }
    }

    /// Fills `filters`, `[point, panel, depth, PANEL]`, for these output channels.
    fn transform_filters(&self, cpu: Machine, sizes: Blocking, columns: Range<usize>, filters: &mut [f32]) {
        let weight = cpu.view(self.weight).all::<f32>().as_chunks::<TAPS>().0;
        let Blocking { method, depth, .. } = sizes;
        let (column_stride, depth_stride, is_turned) = match self.filters {
            Filters::AsStored => (self.from.width(), 1, false),
            Filters::Reversed => (1, self.to.width(), true),
        };
        let shared = cpu.share(filters);
        cpu.ranges(columns.len().div_ceil(PANEL) * depth, POINTS * PANEL, &|lines| {
            // Of the one input channel in a line, or of its two.
            let mut taps = [[[0.0; PANEL]; TAPS]; 2];
            for line in lines {
                let first = columns.start + line / depth * PANEL;
                let len = PANEL.min(columns.end - first);
                for (half, taps) in taps[..method.together()].iter_mut().enumerate() {
                    let own = &weight[first * column_stride + (half * depth + line % depth) * depth_stride..];
                    for lane in (0..len).step_by(8) {
                        let eight = std::array::from_fn(|next| &own[(lane + next) * column_stride][..]);
                        transpose(cpu.level, eight, &mut taps.as_flattened_mut()[lane..], PANEL);
                    }
                    if is_turned {
                        taps.reverse();
                    }
                }
                let halves = taps
                    .each_mut()
                    .map(|taps| Rectangle::of_taps(cpu.share(taps.as_flattened_mut()), (0, PANEL), len));
                let points = Points::new(method, shared, (line * PANEL, sizes.filter_stride), len);
                // SAFETY: these lines are the task's own.
                unsafe { points.fill::<FromFilter, f32>(halves) };
            }
        });
    }
}
