//! A batch of images, as tiles that go to points and come back.

use std::ops::Range;

use super::transform::Halfway;
use super::{Method, OUTPUTS, POINTS};
use crate::backend::Array;
use crate::backend::cpu::micro::STRIP;
use crate::backend::cpu::{ArrayView, Level, Machine, Region, vectorised};

/// Channels that are copied at a time.
pub(super) const RUN: usize = 64;

/// One tile's pixels in f32, row by row, with [`RUN`] channels each.
#[repr(C)]
pub(super) struct Pixels([f32; POINTS * RUN], Halfway);

impl Pixels {
    pub(super) fn new() -> Self {
        Self([0.0; POINTS * RUN], Halfway::default())
    }
}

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

/// `[N,H,W,C]`, with zeros around each image.
pub(super) struct Tiles<'call> {
    view: ArrayView<'call>,
    level: Level,
    height: usize,
    width: usize,
    pub channels: usize,
    grid: Grid,
    padding: usize,
}

impl<'call> Tiles<'call> {
    pub(super) fn new(cpu: Machine<'call>, images: &'call Array, grid: Grid, padding: usize) -> Self {
        let dims = images.dims();
        let view = cpu.view(images);
        Self { view, level: cpu.level, height: dims[1], width: dims[2], channels: dims[3], grid, padding }
    }

    /// Shows `visit` the pixels of a tile's rectangle that lie inside the image: their place in [`Pixels`], their
    /// place in the array, and their length. Pixels that adjoin in both come together.
    #[inline(always)]
    fn each_run(
        &self,
        tile: usize,
        sides: [usize; 2],
        run: Range<usize>,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let Self { height, width, channels, grid, padding, .. } = *self;
        let image = tile / (grid.down * grid.across);
        let top = tile / grid.across % grid.down * grid.method.height();
        let left = tile % grid.across * OUTPUTS;
        let inside = |start: usize, side: usize, length: usize| {
            padding.saturating_sub(start)..side.min((length + padding).saturating_sub(start))
        };
        let columns = inside(left, sides[1], width);
        let together = if channels == RUN && run.len() == RUN { columns.len().max(1) } else { 1 };
        for row in inside(top, sides[0], height) {
            for column in columns.clone().step_by(together) {
                let pixel = (image * height + top + row - padding) * width + left + column - padding;
                visit((row * sides[1] + column) * RUN, pixel * channels + run.start, together * run.len());
            }
        }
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

    fn is_whole(&self, tile: usize, sides: [usize; 2]) -> bool {
        let fits = |start: usize, side: usize, length| {
            start >= self.padding && start + side <= length + self.padding
        };
        fits(tile / self.grid.across % self.grid.down * self.grid.method.height(), sides[0], self.height)
            && fits(tile % self.grid.across * OUTPUTS, sides[1], self.width)
    }

    /// A tile's inputs reach two pixels further than its outputs.
    #[inline(always)]
    fn map_to_points<const ARE_INPUTS: bool>(
        &self,
        tile: usize,
        channels: Range<usize>,
        Pixels(pixels, halfway): &mut Pixels,
        (points, stride): (&mut [f32], usize),
    ) {
        let method = self.grid.method;
        let sides = [method.height(), OUTPUTS].map(|side| if ARE_INPUTS { side + 2 } else { side });
        if !self.is_whole(tile, sides) {
            pixels[..sides[0] * sides[1] * RUN].fill(0.0);
        }
        for first in channels.clone().step_by(RUN) {
            let run = first..channels.end.min(first + RUN);
            self.each_run(tile, sides, run.clone(), |to, from, len| {
                self.view.read_into(from, &mut pixels[to..to + len]);
            });
            let points = &mut points[first - channels.start..];
            vectorised!(self.level, {
                for lane in (0..run.len()).step_by(STRIP) {
                    let (from, to) = ((&pixels[lane..], RUN), (&mut points[lane..], stride));
                    if ARE_INPUTS {
                        method.inputs_to_points(from, to, halfway)
                    } else {
                        method.outputs_to_points(from, to, halfway)
                    }
                }
            });
        }
    }

    /// Writes these `channels` of a tile's inputs at each point. The points are a stride apart.
    pub(super) fn inputs(
        &self,
        tile: usize,
        channels: Range<usize>,
        pixels: &mut Pixels,
        points: (&mut [f32], usize),
    ) {
        self.map_to_points::<true>(tile, channels, pixels, points);
    }

    /// As [`Self::inputs`], for the gradient of a tile's outputs.
    pub(super) fn gradients(
        &self,
        tile: usize,
        channels: Range<usize>,
        pixels: &mut Pixels,
        points: (&mut [f32], usize),
    ) {
        self.map_to_points::<false>(tile, channels, pixels, points);
    }

    /// Writes these `channels` of a tile's outputs from their values at each point, or adds to them.
    ///
    /// # Safety
    /// The caller must own those elements.
    pub(super) unsafe fn put_outputs(
        &self,
        tile: usize,
        channels: Range<usize>,
        Pixels(pixels, halfway): &mut Pixels,
        (points, stride): (&[f32], usize),
        accumulate: bool,
    ) {
        for first in channels.clone().step_by(RUN) {
            let run = first..channels.end.min(first + RUN);
            let points = &points[first - channels.start..];
            vectorised!(self.level, {
                for lane in (0..run.len()).step_by(STRIP) {
                    self.grid.method.points_to_outputs(
                        (&points[lane..], stride),
                        (&mut pixels[lane..], RUN),
                        halfway,
                    );
                }
                self.each_run(tile, [self.grid.method.height(), OUTPUTS], run, |from, to, len| {
                    // SAFETY: the caller's contract.
                    unsafe { self.view.put(to, &pixels[from..from + len], accumulate) };
                });
            });
        }
    }
}
