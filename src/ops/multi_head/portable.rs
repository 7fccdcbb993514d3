//! In Candle's own operations, with all the scores at once.

use candle_core::{D, Device, Tensor};

use super::{Heads, MultiHead, MultiHeadGradient, Sizes};
use crate::Result;
use crate::backend::portable::{keep_where, load, times};
use crate::backend::{Array, PortableForm};

/// `[examples, positions, heads * width]` as `[examples, heads * copies, positions, width]`.
fn split(array: &Array, like: &Array, width: usize, copies: usize) -> Result<Tensor> {
    let [examples, positions, _] = like.shape("attention's operand")?;
    let heads = load(array)?.reshape((examples, positions, (), 1, width))?.repeat((1, 1, 1, copies, 1))?;
    Ok(heads.flatten(2, 3)?.transpose(1, 2)?.contiguous()?)
}

/// The opposite of [`split`], which sums the copies.
fn join(heads: &Tensor, copies: usize) -> Result<Tensor> {
    let (examples, _, positions, width) = heads.dims4()?;
    Ok(heads.reshape((examples, (), copies, positions, width))?.sum(2)?.transpose(1, 2)?)
}

fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Ok(a.contiguous()?.matmul(&b.contiguous()?)?)
}

/// The inputs by head, the softmaxes, and what dropout multiplies those by.
struct Expanded {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    weights: Tensor,
    factors: Tensor,
}

impl Expanded {
    fn new(of: Heads) -> Result<Self> {
        let sizes @ Sizes { examples, steps, length, key_heads, group, width } = of.sizes();
        let pattern = of.pattern;
        let heads = key_heads * group;
        let mask = of.mask.map_or(Ok(vec![1u32; examples * length]), Array::read)?;
        let mut seen = Vec::new();
        let mut factors = Vec::new();
        for query in 0..examples * steps * heads {
            let ids = &mask[query / (steps * heads) * length..][..length];
            let position = sizes.position(query / heads % steps);
            let seed = pattern.dropping.seed(query);
            for (key, &id) in ids.iter().enumerate() {
                let reach = if key < position { pattern.before } else { pattern.after };
                let is_own = !pattern.packed || id == ids[position];
                seen.push(u8::from(key.abs_diff(position) <= reach && id != 0 && is_own));
                factors.push(f32::from(pattern.dropping.keeps(seed, key as u32)) * pattern.dropping.gain);
            }
        }
        let shape = (examples, steps, heads, length);
        let seen = Tensor::from_vec(seen, shape, &Device::Cpu)?.transpose(1, 2)?.contiguous()?;
        let factors = Tensor::from_vec(factors, shape, &Device::Cpu)?.transpose(1, 2)?.contiguous()?;

        let queries = split(of.queries, of.queries, width, 1)?;
        let keys = split(of.keys, of.keys, width, group)?;
        let scores = times(&product(&queries, &keys.t()?)?, pattern.scale)?;
        let hidden = Tensor::full(f32::NEG_INFINITY, scores.shape(), scores.device())?;
        let weights =
            keep_where(&seen, &candle_nn::ops::softmax(&seen.where_cond(&scores, &hidden)?, D::Minus1)?)?;
        Ok(Self { queries, keys, values: split(of.values, of.keys, width, group)?, weights, factors })
    }
}

impl PortableForm for MultiHead<'_> {
    fn run_portable(&self) -> Result<()> {
        let Expanded { values, weights, factors, .. } = Expanded::new(self.of)?;
        self.out.store(&join(&product(&(weights * factors)?, &values)?, 1)?)
    }
}

impl PortableForm for MultiHeadGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, dout, dqueries, dkeys, dvalues } = *self;
        let Sizes { group, width, .. } = of.sizes();
        let Expanded { queries, keys, values, weights, factors } = Expanded::new(of)?;
        let dout = split(dout, of.queries, width, 1)?;
        let dweights = (product(&dout, &values.t()?)? * &factors)?;
        let centred = dweights.broadcast_sub(&(&weights * &dweights)?.sum_keepdim(D::Minus1)?)?;
        let dscores = times(&(&weights * centred)?, of.pattern.scale)?;
        dqueries.store(&join(&product(&dscores, &keys)?, 1)?)?;
        dkeys.store(&join(&product(&dscores.t()?, &queries)?, group)?)?;
        dvalues.store(&join(&product(&(weights * factors)?.t()?, &dout)?, group)?)
    }
}
