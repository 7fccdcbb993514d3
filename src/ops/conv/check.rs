//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::Tensor;

use super::{Conv, ConvInputGradient, ConvWeightGradient};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::cuda::driver::Target;
use crate::backend::portable::patches::{fold, unfold};
use crate::backend::portable::{PortableForm, add, load, rows};
use crate::backend::{Array, Window};

/// `[O,C,size,size]` to `[O, size*size*C]`.
fn filters(weight: &Array) -> Result<Tensor> {
    Ok(load(weight)?.permute((0, 2, 3, 1))?.contiguous()?.flatten_from(1)?)
}

impl PortableForm for Conv<'_> {
    fn run_portable(&self) -> Result<()> {
        self.y.store(&unfold(self.window, self.x, 0.0)?.flatten_from(1)?.matmul(&filters(self.weight)?.t()?)?)
    }
}

impl PortableForm for ConvInputGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { window, dy, weight, dx, accumulate } = *self;
        let gradient = fold(window, &rows(dy)?.matmul(&filters(weight)?)?, dx)?;
        if accumulate { add(dx, &gradient) } else { dx.store(&gradient) }
    }
}

impl PortableForm for ConvWeightGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { window, x, dy, dweight } = *self;
        let gradient = rows(dy)?.t()?.contiguous()?.matmul(&unfold(window, x, 0.0)?.flatten_from(1)?)?;
        let gradient = gradient.reshape((dy.width(), window.size, window.size, x.width()))?;
        add(dweight, &gradient.permute((0, 3, 1, 2))?)
    }
}

pub(crate) const CASES: &[Case] = &[
    ("convolution", |d| convolution(d, Target::Output)),
    ("convolution, input gradient", |d| convolution(d, Target::Input)),
    ("convolution, weight gradient", |d| convolution(d, Target::Filters)),
    ("pointwise convolution", pointwise),
    ("convolution of few channels", few_channels),
];

/// ResNet18's and a vision transformer's. The sizes are those of a window, its stride and its padding, and then
/// an image's side, its channels and the filters.
pub(crate) const LAYERS: &[Case] = &[
    ("convolution, 7x7/2 of 224x224x3 to 64", |d| layer(d, [7, 2, 3], [224, 3, 64])),
    ("convolution, 3x3 of 56x56x64 to 64", |d| layer(d, [3, 1, 1], [56, 64, 64])),
    ("convolution, 3x3/2 of 28x28x128 to 256", |d| layer(d, [3, 2, 1], [28, 128, 256])),
    ("convolution, 1x1/2 of 14x14x256 to 512", |d| layer(d, [1, 2, 0], [14, 256, 512])),
    ("convolution, 3x3 of 7x7x512 to 512", |d| layer(d, [3, 1, 1], [7, 512, 512])),
    ("convolution, 16x16/16 of 224x224x3 to 768", |d| layer(d, [16, 16, 0], [224, 3, 768])),
];

const TARGETS: [Target; 3] = [Target::Output, Target::Input, Target::Filters];

fn layer(
    d: &mut Draw,
    [size, stride, padding]: [usize; 3],
    [side, channels, filters]: [usize; 3],
) -> Result<Vec<Array>> {
    let window = Window { size, stride, padding };
    TARGETS.into_iter().map(|target| pass(d, target, window, [8, side, side, channels], filters)).collect()
}

fn convolution(d: &mut Draw, target: Target) -> Result<Vec<Array>> {
    let size = if d.large { 3 } else { [1, 2, 3, 3, 7][d.below(5)] };
    let window =
        Window { size, stride: 1 + d.below(if d.large { 2 } else { 3 }), padding: d.below(size / 2 + 1) };
    Ok(vec![convolution_by(d, target, window)?])
}

fn pointwise(d: &mut Draw) -> Result<Vec<Array>> {
    let window = Window { size: 1, stride: 1, padding: 0 };
    TARGETS.into_iter().map(|target| convolution_by(d, target, window)).collect()
}

/// As a network's first, whose images' lines may be long.
fn few_channels(d: &mut Draw) -> Result<Vec<Array>> {
    let size = [2, 3, 4, 7][d.below(4)];
    let window = Window { size, stride: 1 + d.below(size.min(3) - 1), padding: d.below(size / 2 + 1) };
    let x_dims = [
        1 + d.below(3),
        size + d.below(6),
        30 + size + d.below(if d.large { 600 } else { 9 }),
        1 + d.below(4),
    ];
    let filters = 16 * (1 + d.below(5));
    let targets = [Target::Output, Target::Filters];
    targets.into_iter().map(|target| pass(d, target, window, x_dims, filters)).collect()
}

fn convolution_by(d: &mut Draw, target: Target, window: Window) -> Result<Array> {
    let least = window.size.saturating_sub(2 * window.padding + 1);
    let n = d.size(3, 5);
    let h = least + d.size(9, 22);
    let w = least + d.size(9, 22);
    let channels = d.size(9, 100);
    let filters = d.size(20, 140);
    pass(d, target, window, [n, h, w, channels], filters)
}

fn pass(d: &mut Draw, target: Target, window: Window, x_dims: [usize; 4], filters: usize) -> Result<Array> {
    let [n, h, w, channels] = x_dims;
    let size = window.size;
    let y_dims = [n, window.positions(h), window.positions(w), filters];
    let x = &d.activation(&x_dims)?;
    let weight = &d.wide(&[filters, channels, size, size])?;
    let dy = &d.activation(&y_dims)?;
    let accumulate = d.flip();
    let y = &d.output(&y_dims)?;
    let dx = &if accumulate { x.clone() } else { d.output(&x_dims)? };
    match target {
        Target::Output => d.backend.run(Conv { window, x, weight, y }).map(|()| y.clone()),
        Target::Input => {
            d.backend.run(ConvInputGradient { window, dy, weight, dx, accumulate }).map(|()| dx.clone())
        }
        Target::Filters => {
            d.backend.run(ConvWeightGradient { window, x, dy, dweight: weight }).map(|()| weight.clone())
        }
    }
}
