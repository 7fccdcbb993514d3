//! Random cases, on which the forms must agree.

use super::ColumnSum;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("column sum", column_sum)];

fn column_sum(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 300), d.size(40, 700)];
    let x = d.activation(&dims)?;
    let out = d.wide(&dims[1..])?;
    d.backend.run(ColumnSum { x: &x, out: &out })?;
    Ok(vec![out])
}
