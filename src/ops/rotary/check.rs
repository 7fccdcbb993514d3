//! Random cases, on which the forms must agree.

use super::{Rotate, Rotation};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("rotary embedding", rotation)];

fn rotation(d: &mut Draw) -> Result<Vec<Array>> {
    let pairs = d.size(9, 64);
    let heads = 1 + d.below(3);
    let dims = [1 + d.below(3), d.size(9, 150), 2 * pairs * heads];
    let frequencies: Vec<f32> = (0..pairs).map(|pair| 0.8f32.powi(pair as i32)).collect();
    let rotation = Rotation { frequencies: &frequencies, first: d.below(2000), inverse: d.flip() };
    let x = d.activation(&dims)?;
    let y = d.over(&x)?;
    d.backend.run(Rotate { rotation, x: &x, y: &y })?;
    Ok(vec![y])
}
