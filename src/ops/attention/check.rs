//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{Attend, AttendGradient, Attention};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add, keep_where, load};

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

pub(crate) const CASES: &[Case] = &[("attention", attention)];

fn attention(d: &mut Draw) -> Result<Vec<Array>> {
    let steps = d.size(5, 40);
    let rows = d.size(6, 12);
    let inner = d.size(40, 600);
    let width = d.size(40, 700);
    let query = &d.activation(&[rows, inner])?;
    let keys = &d.activation(&[steps, rows, inner])?;
    let values = &d.activation(&[steps, rows, width])?;
    let score = &d.filled(&[1, inner], DType::F32, |key, index| key.normal(index) / (inner as f32).sqrt())?;
    let mask = &d.integers(&[steps, rows], DType::U32, 3)?;
    let weights = d.wide(&[rows, steps])?;
    let of = Attention { query, keys, values, score, mask, weights: &weights };
    let context = d.output(&[rows, width])?;
    d.backend.run(Attend { of, context: &context })?;
    let dquery = &d.output(&[rows, inner])?;
    let dscore = &d.wide(&[rows, inner])?;
    let sums = [d.optional_sums(keys.dims())?, d.optional_sums(values.dims())?];
    let [dkeys, dvalues] = sums.each_ref().map(Option::as_ref);
    let dcontext = &d.activation(&[rows, width])?;
    d.backend.run(AttendGradient { of, dcontext, dquery, dscore, dkeys, dvalues })?;
    Ok([&weights, &context, dquery, dscore].into_iter().chain(dkeys).chain(dvalues).cloned().collect())
}
