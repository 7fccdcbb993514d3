//! In Candle's own operations.

use candle_core::Tensor;

use super::{Attend, AttendGradient, Attention};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, keep_where, load};

/// `tanh(keys + query)`, `[S,B,A]`.
fn features(of: Attention) -> Result<Tensor> {
    Ok(load(of.keys)?.broadcast_add(&load(of.query)?)?.tanh()?)
}

impl PortableForm for Attend<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, context } = *self;
        let live = of.mask.tensor()?.ne(0u32)?;
        let scores = features(of)?.broadcast_mul(&load(of.score)?.flatten_all()?)?.sum(2)?;
        let lowest = Tensor::full(f32::MIN, scores.shape(), scores.device())?;
        let top = live.where_cond(&scores, &lowest)?.max_keepdim(0)?;
        let odds = keep_where(&live, &scores.broadcast_sub(&top)?.exp()?)?;
        let weights = keep_where(&live, &odds.broadcast_div(&odds.sum_keepdim(0)?)?)?;
        of.weights.store(&weights.t()?)?;
        context.store(&load(of.values)?.broadcast_mul(&weights.unsqueeze(2)?)?.sum(0)?)
    }
}

impl PortableForm for AttendGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, dcontext, dquery, dscore, dkeys, dvalues } = *self;
        let weights = load(of.weights)?.t()?.unsqueeze(2)?;
        let dcontext = load(dcontext)?;
        let features = features(of)?;
        let dweights = load(of.values)?.broadcast_mul(&dcontext)?.sum_keepdim(2)?;
        let dscores = (&weights * dweights.broadcast_sub(&(&weights * &dweights)?.sum_keepdim(0)?)?)?;
        let slopes = (1.0 - features.sqr()?)?.broadcast_mul(&load(of.score)?.flatten_all()?)?;
        let dsum = slopes.broadcast_mul(&dscores)?;
        dquery.store(&dsum.sum(0)?)?;
        dscore.store(&features.broadcast_mul(&dscores)?.sum(0)?)?;
        dkeys.map_or(Ok(()), |dkeys| add(dkeys, &dsum))?;
        dvalues.map_or(Ok(()), |dvalues| add(dvalues, &weights.broadcast_mul(&dcontext.unsqueeze(0)?)?))
    }
}
