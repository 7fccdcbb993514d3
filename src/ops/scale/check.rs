//! Random cases, on which the forms must agree.

use super::Scale;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("scaling", scale)];

fn scale(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(700, 90_000)];
    let x = &d.activation(&dims)?;
    let y = d.over(x)?;
    d.backend.run(Scale { factor: 1.7, x, y: &y })?;
    Ok(vec![y])
}
