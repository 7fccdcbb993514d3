//! Group normalisation.
//!
//! Both directions take the same three steps, with `factor` being `x` or `dy`: the f64 sums of `factor` and
//! `factor * x` over each channel of each image; four coefficients for each of those channels; and the
//! result, `factor * direct + (x - mean) * centred + shift`.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// `direct`, `mean`, `centred` and `shift`.
const COEFFICIENTS: usize = 4;

/// `x`, `[images, positions, channels]`, with each group of neighbouring channels of each image standardised.
#[derive(Clone, Copy)]
pub(crate) struct Groups<'a> {
    pub x: &'a Array,
    /// f32 `[channels]`
    pub weight: &'a Array,
    /// f32 `[images, groups, 2]`: the mean, and `1 / sqrt(variance + epsilon)`.
    pub statistics: &'a Array,
}

impl<'a> Groups<'a> {
    /// Requires shapes that agree, lists the weight, and gives the activations' type.
    fn agree(self, list: &mut Operands<'a>) -> DType {
        let [images, _, channels] = list.shape(self.x);
        let [rows, groups, figures] = list.shape(self.statistics);
        list.require(rows == images && figures == 2 && channels.is_multiple_of(groups));
        list.reads(self.weight, DType::F32, channels);
        list.activation_type(self.x)
    }

    fn positions(self) -> usize {
        self.x.dims()[1]
    }

    /// Channels in a group.
    fn size(self) -> usize {
        self.x.width() / self.statistics.dims()[1]
    }

    /// The channels of all images.
    fn planes(self) -> usize {
        self.x.dims()[0] * self.x.width()
    }
}

/// Writes the statistics too. `bias` is f32. `y` may be `x`.
pub(crate) struct GroupNorm<'a> {
    pub of: Groups<'a>,
    pub bias: &'a Array,
    pub epsilon: f32,
    pub y: &'a Array,
}

impl Contract for GroupNorm<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, bias, y, .. } = *self;
        list.void_if(y.is_empty());
        let dtype = of.agree(list);
        list.reads(bias, DType::F32, of.x.width());
        list.writes(of.statistics, DType::F32, of.statistics.len());
        list.maps(of.x, y, dtype, of.x.len());
        Work::over([of.x, of.x, y])
    }
}

/// Adds to `dweight` and `dbias`. `dx` may be `dy`.
pub(crate) struct GroupNormGradient<'a> {
    pub of: Groups<'a>,
    pub dy: &'a Array,
    pub dx: &'a Array,
    pub dweight: Option<&'a Array>,
    pub dbias: Option<&'a Array>,
}

impl Contract for GroupNormGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, dy, dx, dweight, dbias } = *self;
        list.void_if(dy.is_empty());
        let dtype = of.agree(list);
        list.reads(of.x, dtype, of.x.len());
        list.reads(of.statistics, DType::F32, of.statistics.len());
        list.maps(dy, dx, dtype, of.x.len());
        list.writes(dweight, DType::F32, of.x.width());
        list.writes(dbias, DType::F32, of.x.width());
        Work::over([of.x, dy, of.x, dy, dx])
    }
}
