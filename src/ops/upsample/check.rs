//! Random cases, on which the forms must agree.

use super::{Resample, Sampling};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("upsampling", upsample)];

fn upsample(d: &mut Draw) -> Result<Vec<Array>> {
    let factor = 1 + d.below(3);
    let small = [1 + d.below(2), 1 + d.below(7), d.size(7, 20), d.size(9, 70)];
    let large = [small[0], small[1] * factor, small[2] * factor, small[3]];
    let mut outputs = Vec::new();
    for (backward, from, to) in [(false, small, large), (true, large, small)] {
        let sampling = Sampling { factor, bilinear: d.flip(), backward };
        let to = d.output(&to)?;
        d.backend.run(Resample { sampling, from: &d.activation(&from)?, to: &to })?;
        outputs.push(to);
    }
    Ok(outputs)
}
