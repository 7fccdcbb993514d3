//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::Pixels;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("pixels", pixels)];

fn pixels(d: &mut Draw) -> Result<Vec<Array>> {
    let n = d.size(3, 6);
    let h = d.size(9, 90);
    let w = d.size(9, 90);
    let sources = [d.integers(&[n, h, w, 3], DType::U8, 256)?, d.wide(&[n, 3, h, w])?];
    let convert = |from: &Array| {
        let to = d.output(&[n, h, w, 3])?;
        d.backend.run(Pixels { from, scale: [0.01, 0.02, 0.03], shift: [-1.0, -2.0, -3.0], to: &to })?;
        Ok(to)
    };
    sources.iter().map(convert).collect()
}
