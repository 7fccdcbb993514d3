//! In Candle's own operations.

use candle_core::Tensor;

use super::{Conv, ConvInputGradient, ConvWeightGradient};
use crate::Result;
use crate::backend::patches::{fold, unfold};
use crate::backend::portable::{add, load, rows};
use crate::backend::{Array, PortableForm};

/// `[O,C,size,size]` to `[O, size*size*C]`.
fn filters(weight: &Array) -> Result<Tensor> {
    Ok(load(weight)?.permute((0, 2, 3, 1))?.contiguous()?.flatten_from(1)?)
}

impl PortableForm for Conv<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { window, x, weight, y } = *self;
        y.store(&unfold(window, x, 0.0)?.flatten_from(1)?.matmul(&filters(weight)?.t()?)?)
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
        add(
            dweight,
            &gradient.reshape((dy.width(), window.size, window.size, x.width()))?.permute((0, 3, 1, 2))?,
        )
    }
}
