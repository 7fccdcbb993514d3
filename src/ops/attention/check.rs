//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{Attend, AttendGradient, Attention};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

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
    let dquery = d.output(&[rows, inner])?;
    let dscore = d.wide(&[rows, inner])?;
    let dkeys = Some(d.wide(keys.dims())?).filter(|_| d.below(4) > 0);
    let dvalues = Some(d.wide(values.dims())?).filter(|_| d.below(4) > 0);
    d.backend.run(AttendGradient {
        of,
        dcontext: &d.activation(&[rows, width])?,
        dquery: &dquery,
        dscore: &dscore,
        dkeys: dkeys.as_ref(),
        dvalues: dvalues.as_ref(),
    })?;
    Ok([weights, context, dquery, dscore].into_iter().chain(dkeys).chain(dvalues).collect())
}
