//! 3x3 convolutions with stride 1 on the CPU, by Winograd's F(4x4, 3x3), as Lavin and Gray apply it.
//!
//! A *tile* is 4x4 outputs, which come from 6x6 inputs. Inputs and filters are each taken to 36 *points*. There a
//! convolution is one product over the channels for each point: 36 multiplications instead of 144.
//!
//! Points that were rounded to bf16 would lose too much that way. For products in pairs a tile is half as high, by
//! F(2x4, 3x3): its 24 points take the time of 12 in f32, and its error is about 0.7%.

mod correlation;
mod points;
#[cfg(test)]
mod tests;
mod tiles;
mod transform;
mod weight_gradient;

pub(super) use correlation::{Correlation, Filters};
pub(super) use weight_gradient::WeightGradient;

use candle_core::DType;

use crate::backend::cpu::Level;
use crate::backend::cpu::micro::STRIP;
use crate::backend::cpu::pairs::is_paired;

/// The width of a tile's outputs, and of its inputs. No tile is higher.
const OUTPUTS: usize = 4;
const INPUTS: usize = 6;
const POINTS: usize = INPUTS * INPUTS;
const TAPS: usize = 9;

/// With fewer channels, the transforms cost what the products save.
const LEAST_CHANNELS: usize = 32;
/// With fewer output pixels, transforming the filters does.
const LEAST_PIXELS: usize = 512;

/// With fewer channels, the further points of a tile in pairs cost what its products save.
const LEAST_PAIRED_CHANNELS: usize = 64;

/// A tile's height, and what its points are multiplied in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Square,
    Paired,
}

impl Method {
    fn of(level: Level, dtype: DType, channels: [usize; 2]) -> Self {
        Self::given(is_paired(level, dtype), channels)
    }

    fn given(has_pairs: bool, channels: [usize; 2]) -> Self {
        if has_pairs && channels.iter().all(|&n| n >= LEAST_PAIRED_CHANNELS && n.is_multiple_of(2 * STRIP)) {
            Self::Paired
        } else {
            Self::Square
        }
    }

    /// The height of a tile's outputs.
    fn height(self) -> usize {
        OUTPUTS / self.together()
    }

    fn points(self) -> usize {
        (self.height() + 2) * INPUTS
    }

    /// The values that one element of an operand holds.
    fn together(self) -> usize {
        if self == Self::Paired { 2 } else { 1 }
    }
}

/// Whether it pays for this output, `[N,H,W,filters]`. If it does, it does for any larger one.
pub(super) fn pays([images, height, width, filters]: [usize; 4], channels: usize) -> bool {
    let are_whole_strips =
        [channels, filters].iter().all(|&n| n >= LEAST_CHANNELS && n.is_multiple_of(STRIP));
    are_whole_strips && height.min(width) >= 3 && images.saturating_mul(height * width) >= LEAST_PIXELS
}

/// What the cost table charges, as operations of a product in f32: without pairs, and with them.
pub(super) fn flops([images, height, width, filters]: [usize; 4], channels: usize) -> [f64; 2] {
    /// What transforming one element at one point is worth: of a tile, and of a filter.
    const PER_TILE: f64 = 16.0;
    const PER_FILTER: f64 = 100.0;
    [false, true].map(|has_pairs| {
        let method = Method::given(has_pairs, [channels, filters]);
        let tiles = images as f64 * (height.div_ceil(method.height()) * width.div_ceil(OUTPUTS)) as f64;
        let area = channels as f64 * filters as f64;
        let products = 2.0 * area / method.together() as f64;
        method.points() as f64
            * (tiles * (products + PER_TILE * (channels + filters) as f64) + PER_FILTER * area)
    })
}
