//! Twins of `candle_nn::rotary_emb`, which pass their gradients back.
//!
//! `cos` and `sin` are `[T,D/2]` or `[B,T,D/2]`, and may have more positions than `xs`.

use candle_core::{D, Result, Tensor};
pub use candle_nn::rotary_emb::*;

use super::attach::attach;

/// Rotates `[B,H,T,D]`, pairing each element of a head's first half with one of its second.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation { fused: candle_nn::rotary_emb::rope, interleaved: false, time_axis: 2 }.apply(xs, cos, sin)
}

/// Rotates `[B,H,T,D]`, pairing neighbours.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation { fused: candle_nn::rotary_emb::rope_i, interleaved: true, time_axis: 2 }.apply(xs, cos, sin)
}

/// As [`rope`], for `[B,T,H,D]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation { fused: candle_nn::rotary_emb::rope_thd, interleaved: false, time_axis: 1 }.apply(xs, cos, sin)
}

#[derive(Clone, Copy)]
struct Rotation {
    fused: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    interleaved: bool,
    /// The heads lie along the other of dimensions 1 and 2.
    time_axis: usize,
}

impl Rotation {
    fn apply(self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let cos = self.positions(cos, xs)?;
        let sin = self.positions(sin, xs)?;
        let result = (self.fused)(&xs.detach().contiguous()?, &cos.detach(), &sin.detach())?;
        attach("rope", &[xs, &cos, &sin], result, move |at| {
            let [x, cos, sin] = &at.inputs;
            // A rotation's transpose is the rotation back.
            let back = || (self.fused)(&at.dy.contiguous()?, cos, &sin.neg()?);
            let dx = at.wanted[0].then(back).transpose()?;
            if !at.wanted[1] && !at.wanted[2] {
                return Ok([dx, None, None]);
            }
            let [x0, x1] = self.pairs(x)?;
            let [dy0, dy1] = self.pairs(at.dy)?;
            let dcos = self.summed_like(((&dy0 * &x0)? + (&dy1 * &x1)?)?, cos)?;
            let dsin = self.summed_like(((dy1 * x0)? - (dy0 * x1)?)?, sin)?;
            Ok([dx, Some(dcos), Some(dsin)])
        })
    }

    /// The part of `table` that `xs` uses. A table that does not fit is left for Candle to refuse.
    fn positions(self, table: &Tensor, xs: &Tensor) -> Result<Tensor> {
        let steps = xs.dim(self.time_axis)?.min(table.dim(D::Minus2)?);
        table.narrow(D::Minus2, 0, steps)?.contiguous()
    }

    /// The first and the second element of each pair.
    fn pairs(self, x: &Tensor) -> Result<[Tensor; 2]> {
        let (rows, second, third, width) = x.dims4()?;
        let (split, axis) = if self.interleaved { ([width / 2, 2], 4) } else { ([2, width / 2], 3) };
        let x = x.reshape((rows, second, third, split[0], split[1]))?;
        Ok([x.get_on_dim(axis, 0)?, x.get_on_dim(axis, 1)?])
    }

    /// The sum over the heads, and over the batch if it shares the `table`.
    fn summed_like(self, terms: Tensor, table: &Tensor) -> Result<Tensor> {
        let by_row = terms.sum(3 - self.time_axis)?;
        if table.rank() == 2 { by_row.sum(0) } else { Ok(by_row) }
    }
}
