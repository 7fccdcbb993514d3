//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::Code;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("quantisation", quantise)];

fn quantise(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 80), d.size(200, 1100)];
    let mut results = Vec::new();
    for code in [Code::Int8, Code::Nf4, Code::FirstMoment, Code::SecondMoment] {
        let power = if code == Code::SecondMoment { 4 } else { 3 };
        let values = d.filled(&dims, DType::F32, |key, index| key.normal(index).powi(power))?;
        let slab = d.backend.encode(&values, code, d.next().bits(0) as u32)?;
        results.push(slab.array.clone());
        results.push(d.backend.decode(slab, d.dtype)?);
    }
    Ok(results)
}
