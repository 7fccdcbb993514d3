//! In Candle's own operations.

use candle_core::DType;

use super::ColumnSum;
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, rows};

impl PortableForm for ColumnSum<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { x, out } = *self;
        add(out, &rows(x)?.to_dtype(DType::F64)?.sum(0)?)
    }
}
