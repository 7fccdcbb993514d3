//! Random cases, on which the forms must agree.

use super::{RmsNorm, RmsNormGradient};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::ops::row_norm::RowNorm;

pub(crate) const CASES: &[Case] = &[("RMS norm", rms_norm)];

pub(crate) const LAYERS: &[Case] = &[
    ("RMS norm, 2,048 rows of 576", |d| both_passes(d, [2048, 576])),
    ("RMS norm, 16 rows of 4,096", |d| both_passes(d, [16, 4096])),
];

fn rms_norm(d: &mut Draw) -> Result<Vec<Array>> {
    // In a row of one element, the gradient is all rounding.
    let dims = [d.size(40, 300), 8 + d.size(40, 600)];
    both_passes(d, dims)
}

fn both_passes(d: &mut Draw, dims: [usize; 2]) -> Result<Vec<Array>> {
    let x = &d.activation(&dims)?;
    let weight = &d.wide(&dims[1..])?;
    let dy = &d.activation(&dims)?;
    let of = RowNorm { x, weight, epsilon: 1e-2 };
    let dx = d.over(dy)?;
    let dweight = Some(d.wide(&dims[1..])?).filter(|_| d.below(4) > 0);
    d.backend.run(RmsNormGradient { of, dy, dx: &dx, dweight: dweight.as_ref() })?;
    let y = d.over(x)?;
    d.backend.run(RmsNorm { of, y: &y })?;
    Ok([y, dx].into_iter().chain(dweight).collect())
}
