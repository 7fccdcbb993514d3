//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use super::Scale;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, load, times};

impl PortableForm for Scale<'_> {
    fn run_portable(&self) -> Result<()> {
        self.y.store(&times(&load(self.x)?, self.factor)?)
    }
}

pub(crate) const CASES: &[Case] = &[("scaling", scale)];

fn scale(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(700, 90_000)];
    let x = &d.activation(&dims)?;
    let y = d.over(x)?;
    d.backend.run(Scale { factor: 1.7, x, y: &y })?;
    Ok(vec![y])
}
