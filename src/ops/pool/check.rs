//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::{Array, Window};

pub(crate) const CASES: &[Case] = &[("pooling", pooling)];

fn pooling(d: &mut Draw) -> Result<Vec<Array>> {
    let window = Window { size: 2 + d.below(2), stride: 1 + d.below(3), padding: d.below(2) };
    let n = d.size(3, 5);
    let h = 2 + d.size(9, 30);
    let w = 2 + d.size(9, 30);
    let c = d.size(20, 90);
    let y_dims = [n, window.positions(h), window.positions(w), c];
    // Few distinct values, so that windows tie.
    let x = d.integers(&[n, h, w, c], d.dtype, 6)?;
    let dy = d.activation(&y_dims)?;
    let y = d.output(&y_dims)?;
    let choice = d.integers(&y_dims, DType::U8, 9)?;
    let dx = d.output(x.dims())?;
    d.backend.run(MaxPool { window, x: &x, y: &y, choice: &choice })?;
    d.backend.run(MaxPoolGradient { window, dy: &dy, choice: &choice, dx: &dx })?;
    let mean = d.output(&[n, c])?;
    let spread = d.output(x.dims())?;
    d.backend.run(MeanPool { x: &x, y: &mean })?;
    d.backend.run(MeanPoolGradient { dy: &d.activation(&[n, c])?, dx: &spread })?;
    Ok(vec![y, choice, dx, mean, spread])
}
