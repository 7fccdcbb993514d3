//! Layer norm and RMS norm over the last dimension, whose backward needs only their input.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::LayerNorm;

use super::attach::{Unwinding, attach, widened};

/// Layer norm, scaled by `alpha` and shifted by `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(xs, &LayerNorm::new(alpha.clone(), beta.clone(), eps.into()))
}

/// RMS norm, scaled by `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(xs, &LayerNorm::rms_norm(alpha.clone(), eps.into()))
}

#[derive(Clone, Copy)]
struct Norm {
    removes_mean: bool,
    eps: f64,
}

/// What `layer` makes of `x`.
pub(super) fn normalise(x: &Tensor, layer: &LayerNorm) -> Result<Tensor> {
    let norm = Norm { removes_mean: layer.remove_mean(), eps: layer.eps() };
    let weight = layer.weight().detach();
    let bias = layer.bias().map(Tensor::detach);
    let result = norm.forward(&x.detach().contiguous()?, weight, bias)?;
    let inputs: Vec<&Tensor> = [x, layer.weight()].into_iter().chain(layer.bias()).collect();
    attach("norm", &inputs, result, move |at| norm.backward(at))
}

impl Norm {
    fn forward(self, x: &Tensor, weight: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
        // Candle's fused kernels have no f64, and take only vectors.
        let is_vector = |tensor: &Tensor| tensor.rank() == 1 && tensor.is_contiguous();
        let fuses = x.dtype() != DType::F64 && is_vector(&weight) && bias.as_ref().is_none_or(is_vector);
        let eps = self.eps as f32;
        match (bias, self.removes_mean) {
            (Some(bias), true) if fuses => candle_nn::ops::layer_norm(x, &weight, &bias, eps),
            (Some(bias), _) => self.forward(x, weight, None)?.broadcast_add(&bias),
            (None, true) => LayerNorm::new_no_bias(weight, self.eps).forward(x),
            (None, false) if fuses => candle_nn::ops::rms_norm(x, &weight, eps),
            (None, false) => LayerNorm::rms_norm(weight, self.eps).forward(x),
        }
    }

    fn centred(self, x: Tensor) -> Result<Tensor> {
        if self.removes_mean { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?) } else { Ok(x) }
    }

    fn backward(self, at: Unwinding) -> Result<[Option<Tensor>; 3]> {
        let [x, weight, bias] = &at.inputs;
        let dy = widened(at.dy)?;
        let centred = self.centred(widened(x)?)?;
        let deviation = (centred.sqr()?.mean_keepdim(D::Minus1)? + self.eps)?.sqrt()?;
        let normed = centred.broadcast_div(&deviation)?;
        drop(centred);

        let dweight = at.wanted[1].then(|| summed_like(&(&dy * &normed)?, weight)).transpose()?;
        let dbias = at.wanted[2].then(|| summed_like(&dy, bias)).transpose()?;
        if !at.wanted[0] {
            return Ok([None, dweight, dbias]);
        }
        let dnormed = dy.broadcast_mul(&widened(weight)?)?;
        let along = (&dnormed * &normed)?.mean_keepdim(D::Minus1)?;
        let across = (self.centred(dnormed)? - normed.broadcast_mul(&along)?)?;
        Ok([Some(across.broadcast_div(&deviation)?.to_dtype(x.dtype())?), dweight, dbias])
    }
}

/// The sum of `terms` over the dimensions along which `like` was broadcast.
fn summed_like(terms: &Tensor, like: &Tensor) -> Result<Tensor> {
    let sum = if like.dims() == [terms.dim(D::Minus1)?] {
        // A product is many times faster than Candle's sum over leading dimensions.
        let rows = terms.reshape(((), like.elem_count()))?;
        Tensor::ones((1, rows.dim(0)?), rows.dtype(), rows.device())?.matmul(&rows)?
    } else {
        let leading = terms.rank() - like.rank();
        let is_broadcast = |&axis: &usize| axis < leading || like.dims()[axis - leading] == 1;
        terms.sum_keepdim((0..terms.rank()).filter(is_broadcast).collect::<Vec<_>>())?
    };
    sum.reshape(like.shape())?.to_dtype(like.dtype())
}
