//! A batch of images, as tiles that go to points and come back.

#![allow(clippy::needless_range_loop, reason = "this form vectorises")]

use std::ops::Range;

use super::transform::{Halfway, Lanes, from_strided, to_strided, to_strided_pairs};
use super::{INPUTS, Method, OUTPUTS};
use crate::backend::Array;
use crate::backend::cpu::elementwise::{Held, held};
use crate::backend::cpu::micro::STRIP;
use crate::backend::cpu::{ArrayView, Level, Machine, Region, vectorised};

/// How many tiles cover a convolution's output.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    method: Method,
    images: usize,
    down: usize,
    across: usize,
}

impl Grid {
    pub(super) fn over(output: &Array, method: Method) -> Self {
        let dims = output.dims();
        Self {
            method,
            images: dims[0],
            down: dims[1].div_ceil(method.height()),
            across: dims[2].div_ceil(OUTPUTS),
        }
    }

    pub(super) fn count(self) -> usize {
        self.images.saturating_mul(self.down * self.across)
    }
}

/// The offset of a row or a column that is outside the image. Two of them still add up without overflow.
const OUTSIDE: usize = usize::MAX / 4;

/// Where a tile lies. The loops take a copy, so that its fields stay in registers.
#[derive(Clone, Copy)]
struct Place<'call> {
    view: ArrayView<'call>,
    /// The offset of each of its rows, and of its columns.
    rows: [usize; INPUTS],
    columns: [usize; INPUTS],
}

impl Place<'_> {
    /// Where a pixel's channel `first` is, unless it is outside the image.
    #[inline(always)]
    fn start(&self, [row, column, _]: [usize; 3], first: usize) -> Option<usize> {
        let start = self.rows[row] + self.columns[column] + first;
        if start <= self.view.len() - STRIP { Some(start) } else { None }
    }

    #[inline(always)]
    fn lanes<T: Held>(&self, start: usize) -> Lanes {
        let held = self.view.slice::<T>(start, STRIP);
        let mut lanes = [0.0; STRIP];
        for lane in 0..STRIP {
            lanes[lane] = held[lane].widen();
        }
        lanes
    }
}

/// What some images are to a convolution.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// Its output, or the gradient of that.
    Outputs,
    /// A tile's inputs reach two pixels further than its outputs.
    Inputs,
    /// The same, with their points in pairs of neighbouring channels.
    PairedInputs,
}

/// `[N,H,W,C]`, with zeros around each image.
pub(super) struct Tiles<'call> {
    view: ArrayView<'call>,
    level: Level,
    height: usize,
    width: usize,
    pub channels: usize,
    grid: Grid,
    padding: usize,
    role: Role,
}

impl<'call> Tiles<'call> {
    pub(super) fn new(
        cpu: Machine<'call>,
        images: &'call Array,
        role: Role,
        grid: Grid,
        padding: usize,
    ) -> Self {
        let dims = images.dims();
        let view = cpu.view(images);
        Self {
            view,
            level: cpu.level,
            height: dims[1],
            width: dims[2],
            channels: dims[3],
            grid,
            padding,
            role,
        }
    }

    #[inline(always)]
    fn place(&self, tile: usize) -> Place<'call> {
        let Self { view, height, width, channels, grid, padding, .. } = *self;
        let band = tile / grid.across;
        let [top, left] = [band % grid.down * grid.method.height(), tile % grid.across * OUTPUTS];
        let first_line = band / grid.down * height;
        let mut place = Place { view, rows: [OUTSIDE; INPUTS], columns: [OUTSIDE; INPUTS] };
        for step in 0..INPUTS {
            let [row, column] = [(top + step).wrapping_sub(padding), (left + step).wrapping_sub(padding)];
            place.rows[step] = if row < height { (first_line + row) * width * channels } else { OUTSIDE };
            place.columns[step] = if column < width { column * channels } else { OUTSIDE };
        }
        place
    }

    /// Where these `channels` lie, in the lines of pixels that come first in `tiles`: those under their outputs, or
    /// for inputs the ones that no tile above them needs.
    pub(super) fn region(&self, tiles: Range<usize>, channels: Range<usize>) -> Region {
        let Self { height, width, grid, padding, .. } = *self;
        let [first, end] = [tiles.start, tiles.end].map(|tile| {
            let band = tile.min(grid.count()).div_ceil(grid.across);
            let top = (band % grid.down * grid.method.height() + padding).min(height);
            (band / grid.down * height + top) * width
        });
        if channels.len() == self.channels {
            return self.view.region((first * self.channels, 0), [1, (end - first) * self.channels]);
        }
        self.view
            .region((first * self.channels + channels.start, self.channels), [end - first, channels.len()])
    }

    /// Writes these `channels` of a tile at each point. The points are a stride apart.
    pub(super) fn put_points(
        &self,
        tile: usize,
        channels: Range<usize>,
        halfway: &mut Halfway,
        points: (&mut [f32], usize),
    ) {
        held!(self.view, self.map_to_points(tile, channels, halfway, points));
    }

    fn map_to_points<T: Held>(
        &self,
        tile: usize,
        channels: Range<usize>,
        halfway: &mut Halfway,
        (points, stride): (&mut [f32], usize),
    ) {
        vectorised!(self.level, {
            let (place, stride, level, method) = (self.place(tile), stride, self.level, self.grid.method);
            for first in channels.clone().step_by(STRIP) {
                let from = std::convert::identity(
                    #[inline(always)]
                    |pixel| match place.start(pixel, first) {
                        Some(start) => place.lanes::<T>(start),
                        None => [0.0; STRIP],
                    },
                );
                let offset = first - channels.start;
                match self.role {
                    Role::Inputs => {
                        method.inputs_to_points(from, to_strided(&mut points[offset..], stride), halfway)
                    }
                    Role::Outputs => {
                        method.outputs_to_points(from, to_strided(&mut points[offset..], stride), halfway)
                    }
                    Role::PairedInputs => {
                        let to = to_strided_pairs(level, &mut points[offset / 2..], stride);
                        Method::Paired.inputs_to_points(from, to, halfway)
                    }
                }
            }
        });
    }

    /// Writes these `channels` of a tile's outputs from their values at each point, or adds to them.
    ///
    /// # Safety
    /// The caller must own those elements.
    pub(super) unsafe fn put_outputs(
        &self,
        tile: usize,
        channels: Range<usize>,
        halfway: &mut Halfway,
        points: (&[f32], usize),
        accumulate: bool,
    ) {
        // SAFETY: the caller's contract.
        unsafe { held!(self.view, self.map_to_outputs(tile, channels, halfway, points, accumulate)) };
    }

    /// # Safety
    /// As for [`Self::put_outputs`].
    unsafe fn map_to_outputs<T: Held>(
        &self,
        tile: usize,
        channels: Range<usize>,
        halfway: &mut Halfway,
        (points, stride): (&[f32], usize),
        accumulate: bool,
    ) {
        vectorised!(self.level, {
            let (place, stride, method) = (self.place(tile), stride, self.grid.method);
            let count = method.height() * OUTPUTS;
            let starts =
                |first| (0..count).map(move |at| place.start([at / OUTPUTS, at % OUTPUTS, at], first));
            // A strip's outputs are rounded in one loop. A loop for each vector would not always be vectorised.
            let mut sums = [0.0; OUTPUTS * OUTPUTS * STRIP];
            let mut held = [[T::default(); STRIP]; OUTPUTS * OUTPUTS];
            for first in channels.clone().step_by(STRIP) {
                let from = from_strided(&points[first - channels.start..], stride);
                method.points_to_outputs(from, to_strided(&mut sums, STRIP), halfway);
                if accumulate {
                    for (held, start) in held.iter_mut().zip(starts(first)) {
                        if let Some(start) = start {
                            held.copy_from_slice(place.view.slice(start, STRIP));
                        }
                    }
                    for (sum, held) in sums.iter_mut().zip(held[..count].as_flattened()) {
                        *sum += held.widen();
                    }
                }
                for (held, &sum) in held[..count].as_flattened_mut().iter_mut().zip(&sums) {
                    *held = T::narrow(sum);
                }
                for (held, start) in held.iter().zip(starts(first)) {
                    if let Some(start) = start {
                        // SAFETY: the caller's contract.
                        unsafe { place.view.slice_mut(start, STRIP) }.copy_from_slice(held);
                    }
                }
            }
        });
    }
}
