//! In Candle's own operations.

use candle_core::Tensor;

use super::{CausalSoftmax, SoftmaxGradient};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{rows, times};

impl PortableForm for CausalSoftmax<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { scores, group, scale, weights } = *self;
        let height = scores.height();
        let width = scores.width();
        let scores = times(&rows(scores)?, scale)?;
        let own = (0..height).map(|row| (width - height / group + row / group) as u32);
        let own = Tensor::from_iter(own, scores.device())?.unsqueeze(1)?;
        let seen = Tensor::arange(0, width as u32, scores.device())?.broadcast_le(&own)?;
        let hidden = Tensor::full(f32::NEG_INFINITY, scores.shape(), scores.device())?;
        weights.store(&candle_nn::ops::softmax(&seen.where_cond(&scores, &hidden)?, 1)?)
    }
}

impl PortableForm for SoftmaxGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { weights, dweights, scale, dscores } = *self;
        let weights = rows(weights)?;
        let dweights = rows(dweights)?;
        let centred = dweights.broadcast_sub(&(&weights * &dweights)?.sum_keepdim(1)?)?;
        dscores.store(&times(&(weights * centred)?, scale)?)
    }
}
