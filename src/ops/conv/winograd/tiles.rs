//! A batch of images, as tiles that go to points and come back.

use std::ops::Range;

use super::points::{Points, Rectangle, Side};
use super::transform::{FromInputs, FromOutputs, ToOutputs};
use super::{Method, OUTPUTS};
use crate::backend::Array;
use crate::backend::cpu::{ArrayView, Held, Machine, Region, held};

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

/// What some images are to a convolution.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// Its output, or the gradient of that.
    Outputs,
    /// A tile's inputs reach two pixels further than its outputs.
    Inputs,
}

/// `[N,H,W,C]`, with zeros around each image.
pub(super) struct Tiles<'call> {
    view: ArrayView<'call>,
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
        Self { view, height: dims[1], width: dims[2], channels: dims[3], grid, padding, role }
    }

    /// `len` channels of a tile. One past the last tile is all zeros.
    #[inline(always)]
    fn pixels<T: Held>(&self, [tile, first]: [usize; 2], len: usize) -> Rectangle<'call, T> {
        let Self { view, height, width, channels, grid, padding, .. } = *self;
        let band = tile / grid.across;
        let image = band / grid.down;
        let side = |len, stride, first: usize| Side { len, stride, first: first.wrapping_sub(padding) };
        let down = side(height, width * channels, band % grid.down * grid.method.height());
        let across = side(width, channels, tile % grid.across * OUTPUTS);
        let start = image.min(grid.images - 1) * height * width * channels + first;
        let pixels = Rectangle::new(view, start, [down, across], len);
        if image < grid.images { pixels } else { pixels.emptied() }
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

    /// Fills `points` from a tile and a first channel. In pairs, another such gives their high halves.
    ///
    /// # Safety
    /// The caller must own the points.
    pub(super) unsafe fn put_points(&self, halves: [[usize; 2]; 2], points: Points) {
        // SAFETY: the caller's contract.
        unsafe { held!(self.view, self.map_to_points(halves, points)) };
    }

    unsafe fn map_to_points<T: Held>(&self, [low, high]: [[usize; 2]; 2], points: Points) {
        let halves = [self.pixels(low, points.len), self.pixels(high, points.len)];
        // SAFETY: as for `put_points`.
        unsafe {
            match self.role {
                Role::Inputs => points.fill::<FromInputs, T>(halves),
                Role::Outputs => points.fill::<FromOutputs, T>(halves),
            }
        }
    }

    /// Writes a tile's outputs from `points`, starting at the channel `first`, or adds to them.
    ///
    /// # Safety
    /// The caller must own those elements.
    pub(super) unsafe fn put_outputs(&self, tile: usize, first: usize, points: Points, accumulate: bool) {
        assert!(self.view.is_output());
        // SAFETY: the caller's contract.
        unsafe { held!(self.view, self.map_to_outputs(tile, first, points, accumulate)) };
    }

    unsafe fn map_to_outputs<T: Held>(&self, tile: usize, first: usize, points: Points, accumulate: bool) {
        // SAFETY: as for `put_outputs`.
        unsafe { points.put::<ToOutputs, T>(self.pixels([tile, first], points.len), accumulate) };
    }
}
