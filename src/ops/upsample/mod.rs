//! Upsampling of `[N,H,W,C]` images by a whole factor, and its gradient.

pub(super) mod check;
mod cpu;
mod cuda;

use std::ops::Range;

use crate::backend::{Array, Contract, Operands, Work};

/// How the cells of an axis follow from those of the same axis of another image. The kernels have a copy.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Sampling {
    pub factor: usize,
    /// If not, each cell of the large image is the nearest of the small one. Corners are not aligned.
    pub bilinear: bool,
    /// Whether it goes from the large image's gradient to the small one's, by the same weights.
    pub backward: bool,
}

impl Sampling {
    /// The share of the small image's `cell`, of `count`, in the large image's `large`.
    fn weight(self, large: usize, cell: usize, count: usize) -> f32 {
        if !self.bilinear {
            return f32::from(large / self.factor == cell);
        }
        // Centres, in half cells of the large image. Beyond the outermost, the edge repeats.
        let span = 2 * self.factor;
        let centre = (2 * large + 1).clamp(self.factor, span * count - self.factor);
        span.saturating_sub(centre.abs_diff(span * cell + self.factor)) as f32 / span as f32
    }

    /// The cells, of `count` in the source, that may have a share in the result's `cell`.
    fn near(self, cell: usize, count: usize) -> Range<usize> {
        let reach = usize::from(self.bilinear);
        let (small, scale) = if self.backward { (cell, self.factor) } else { (cell / self.factor, 1) };
        small.saturating_sub(reach) * scale..count.min((small + reach + 1) * scale)
    }

    /// Those that have one, each with its share.
    fn sources(self, cell: usize, count: usize) -> impl Iterator<Item = (usize, f32)> {
        let share = move |source| match self.backward {
            true => (source, self.weight(source, cell, count / self.factor)),
            false => (source, self.weight(cell, source, count)),
        };
        self.near(cell, count).map(share).filter(|&(_, weight)| weight > 0.0)
    }
}

pub(crate) struct Resample<'a> {
    pub sampling: Sampling,
    pub from: &'a Array,
    pub to: &'a Array,
}

impl Contract for Resample<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { sampling, from, to } = *self;
        list.void_if(to.is_empty());
        let [small, large] = if sampling.backward { [to, from] } else { [from, to] };
        let [images, height, width, channels] = list.shape(small);
        let [height, width] = [height, width].map(|side| side.saturating_mul(sampling.factor));
        list.require(sampling.factor > 0 && large.dims() == [images, height, width, channels]);
        let dtype = list.reads_activations(from);
        list.writes(to, dtype, to.len());
        Work::over([from, to])
    }
}
