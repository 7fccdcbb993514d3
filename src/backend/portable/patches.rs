//! What the portable convolution and pooling share: each window's cells, gathered and scattered.
//!
//! Candle's own convolution and pooling gradients are avoided: some are wrong, and some refuse odd sizes.

use candle_core::{DType, Device, Tensor};

use super::load;
use crate::Result;
use crate::backend::array::Array;
use crate::backend::window::Window;

/// For each position and cell of the window, the pixel under it. Padding is pixel `height * width`.
fn cells(window: Window, height: usize, width: usize, device: &Device) -> Result<Tensor> {
    let along = |length: usize, position: usize| {
        (0..window.size).map(move |cell| {
            (position * window.stride + cell).checked_sub(window.padding).filter(|&at| at < length)
        })
    };
    let mut pixels = Vec::new();
    for row in 0..window.positions(height) {
        for column in 0..window.positions(width) {
            for y in along(height, row) {
                let pixel = |x: Option<usize>| y.zip(x).map_or(height * width, |(y, x)| y * width + x) as u32;
                pixels.extend(along(width, column).map(pixel));
            }
        }
    }
    Ok(Tensor::new(pixels, device)?)
}

/// `[N,H,W,C]` to `[N*OH*OW, size*size, C]`, with `padding` outside the image.
pub(crate) fn unfold(window: Window, x: &Array, padding: f32) -> Result<Tensor> {
    let [count, height, width, channels] = x.shape("an image")?;
    let pixels = load(x)?.reshape((count, height * width, channels))?;
    let outside = Tensor::full(padding, (count, 1, channels), pixels.device())?;
    let cells = cells(window, height, width, pixels.device())?;
    let gathered = Tensor::cat(&[pixels, outside], 1)?.contiguous()?.index_select(&cells, 1)?;
    Ok(gathered.reshape(((), window.size * window.size, channels))?)
}

/// The transpose of [`unfold`], to the shape of `like`.
pub(crate) fn fold(window: Window, patches: &Tensor, like: &Array) -> Result<Tensor> {
    let [count, height, width, channels] = like.shape("an image")?;
    let sums = Tensor::zeros((count, height * width + 1, channels), DType::F32, patches.device())?;
    let cells = cells(window, height, width, patches.device())?;
    let patches = patches.contiguous()?.reshape((count, (), channels))?;
    Ok(sums.index_add(&cells, &patches, 1)?.narrow(1, 0, height * width)?)
}
