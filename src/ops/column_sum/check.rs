//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::DType;

use super::ColumnSum;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add, rows};

impl PortableForm for ColumnSum<'_> {
    fn run_portable(&self) -> Result<()> {
        add(self.out, &rows(self.x)?.to_dtype(DType::F64)?.sum(0)?)
    }
}

pub(crate) const CASES: &[Case] = &[("column sum", column_sum)];

fn column_sum(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 300), d.size(40, 700)];
    let x = d.activation(&dims)?;
    let out = d.wide(&dims[1..])?;
    d.backend.run(ColumnSum { x: &x, out: &out })?;
    Ok(vec![out])
}
