//! Candle's fused softmax, with a gradient.

use candle_core::{D, Result, Tensor};

use super::attach::{attach, widened};

/// The softmax over the last dimension. Its backward needs only its result.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    let result = candle_nn::ops::softmax_last_dim(&xs.detach().contiguous()?)?;
    attach("softmax", &[xs], result, |at| {
        let y = widened(&at.y)?;
        let dy = widened(at.dy)?;
        let expected = (&y * &dy)?.sum_keepdim(D::Minus1)?;
        let dx = (dy.broadcast_sub(&expected)? * y)?;
        Ok([Some(dx.to_dtype(at.y.dtype())?), None, None])
    })
}
