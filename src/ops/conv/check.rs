//! Random cases, on which the forms must agree.

use super::{Conv, ConvInputGradient, ConvWeightGradient};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::cuda::driver::Target;
use crate::backend::{Array, Window};

pub(crate) const CASES: &[Case] = &[
    ("convolution", |d| convolution(d, Target::Output)),
    ("convolution, input gradient", |d| convolution(d, Target::Input)),
    ("convolution, weight gradient", |d| convolution(d, Target::Filters)),
    ("pointwise convolution", pointwise),
];

fn convolution(d: &mut Draw, target: Target) -> Result<Vec<Array>> {
    let size = if d.large { 3 } else { [1, 2, 3, 3, 7][d.below(5)] };
    let window =
        Window { size, stride: 1 + d.below(if d.large { 2 } else { 3 }), padding: d.below(size / 2 + 1) };
    convolution_by(d, target, window)
}

fn pointwise(d: &mut Draw) -> Result<Vec<Array>> {
    let window = Window { size: 1, stride: 1, padding: 0 };
    let outputs =
        [Target::Output, Target::Input, Target::Filters].map(|target| convolution_by(d, target, window));
    Ok(outputs.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

fn convolution_by(d: &mut Draw, target: Target, window: Window) -> Result<Vec<Array>> {
    let size = window.size;
    let least = size.saturating_sub(2 * window.padding + 1);
    let n = d.size(3, 5);
    let h = least + d.size(9, 22);
    let w = least + d.size(9, 22);
    let channels = d.size(9, 100);
    let filters = d.size(20, 140);
    let x_dims = [n, h, w, channels];
    let y_dims = [n, window.positions(h), window.positions(w), filters];
    let x = d.activation(&x_dims)?;
    let weight = d.wide(&[filters, channels, size, size])?;
    let dy = d.activation(&y_dims)?;
    let accumulate = d.flip();
    let y = d.output(&y_dims)?;
    let dx = if accumulate { x.clone() } else { d.output(&x_dims)? };
    let out = match target {
        Target::Output => {
            d.backend.run(Conv { window, x: &x, weight: &weight, y: &y })?;
            &y
        }
        Target::Input => {
            d.backend.run(ConvInputGradient { window, dy: &dy, weight: &weight, dx: &dx, accumulate })?;
            &dx
        }
        Target::Filters => {
            d.backend.run(ConvWeightGradient { window, x: &x, dy: &dy, dweight: &weight })?;
            &weight
        }
    };
    Ok(vec![out.clone()])
}
