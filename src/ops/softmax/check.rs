//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{CausalSoftmax, SoftmaxGradient};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("causal softmax", causal_softmax)];

fn causal_softmax(d: &mut Draw) -> Result<Vec<Array>> {
    let steps = d.size(9, 70);
    let group = 1 + d.below(3);
    let scale = 0.25;
    let dims = [steps * group, steps + d.below(2) * d.size(30, 500)];
    let scores = &d.filled(&dims, DType::F32, |key, index| key.below(index, 64) as f32 / 2.0 + 400.0)?;
    let weights = if d.dtype == DType::F32 { d.over(scores)? } else { d.output(&dims)? };
    d.backend.run(CausalSoftmax { scores, group, scale, weights: &weights })?;
    let saved = &d.activation(&dims)?;
    let dweights = &d.wide(&dims)?;
    let dscores = d.over(saved)?;
    d.backend.run(SoftmaxGradient { weights: saved, dweights, scale, dscores: &dscores })?;
    Ok(vec![weights, dscores])
}
