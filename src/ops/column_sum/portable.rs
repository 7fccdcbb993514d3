//! In Candle's own operations.

use super::ColumnSum;
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, rows};

impl PortableForm for ColumnSum<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { x, out } = *self;
        add(out, &rows(x)?.sum(0)?)
    }
}
