//! Random cases, on which the forms must agree.

use super::{GroupNorm, GroupNormGradient, Groups};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("group norm", group_norm)];

fn group_norm(d: &mut Draw) -> Result<Vec<Array>> {
    let images = 1 + d.below(3);
    let groups = 1 + d.below(3);
    let channels = groups * d.size(9, 12);
    // In a group of few elements, the gradient is all rounding.
    let dims = [images, 8 + d.size(40, 1700), channels];
    let x = &d.filled(&dims, d.dtype, |key, index| key.below(index, 16) as f32 / 4.0 + 6.0)?;
    let statistics = d.wide(&[images, groups, 2])?;
    let of = Groups { x, weight: &d.wide(&[channels])?, statistics: &statistics };
    let own_x = &d.backend.copy(x, d.dtype)?;
    let y = d.over(own_x)?;
    d.backend.run(GroupNorm {
        of: Groups { x: own_x, ..of },
        bias: &d.wide(&[channels])?,
        epsilon: 1e-2,
        y: &y,
    })?;

    let dy = &d.activation(&dims)?;
    let dx = d.over(dy)?;
    let dweight = Some(d.wide(&[channels])?).filter(|_| d.below(4) > 0);
    let dbias = Some(d.wide(&[channels])?).filter(|_| d.below(4) > 0);
    d.backend.run(GroupNormGradient { of, dy, dx: &dx, dweight: dweight.as_ref(), dbias: dbias.as_ref() })?;
    Ok([y, dx, statistics].into_iter().chain(dweight).chain(dbias).collect())
}
