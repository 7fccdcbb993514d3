//! In Candle's own operations.

use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{load, times};

impl PortableForm for super::Scale<'_> {
    fn run_portable(&self) -> Result<()> {
        self.y.store(&times(&load(self.x)?, self.factor)?)
    }
}
