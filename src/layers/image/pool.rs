//! Pooling of `[N,H,W,C]` images.

use candle_core::DType;

use crate::error::require;
use crate::ops::Window;
use crate::ops::pool::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::{Context, Result, Value};

/// The shape that `window` makes of an image's.
pub(super) fn slide(window: Window, [count, height, width, channels]: [usize; 4]) -> Result<[usize; 4]> {
    require!(
        window.stride > 0 && window.padding < window.size,
        "{window:?} needs a stride, and less padding than size"
    );
    let rows = window.positions(height);
    let columns = window.positions(width);
    require!(height * width * rows * columns > 0, "a {height}x{width} image is too small for {window:?}");
    Ok([count, rows, columns, channels])
}

impl Context<'_> {
    /// The largest value in each square window, as `torch.nn.MaxPool2d`. One byte an output is kept.
    ///
    /// `[N,H,W,C]` to `[N,H',W',C]`, where `H' = (H + 2 * padding - size) / stride + 1`.
    ///
    /// ```
    #[doc = in_block!(x: [2, 8, 8, 3])]
    /// let y = cx.max_pool(x, 3, 2, 1)?;
    /// assert_eq!(y.dims(), [2, 4, 4, 3]);
    #[doc = end_block!()]
    /// ```
    pub fn max_pool(&mut self, x: Value, size: usize, stride: usize, padding: usize) -> Result<Value> {
        let most = MaxPool::MOST_SIZE;
        require!(size <= most, "a max-pool's window can be {most} wide at most, not {size}");
        self.layer("max-pool", None);
        let window = Window { size, stride, padding };
        let Value { array: x, slot, .. } = self.activation(x)?;
        let input = x.shape("a max-pool's input")?;
        let dims = slide(window, input)?;
        let y = self.backend.empty(&dims, x.dtype())?;
        let choice = self.backend.empty(&dims, DType::U8)?;
        self.backend.run(MaxPool { window, x: &x, signs: None, y: &y, choice: &choice })?;
        Ok(self.result(y, slot.is_some(), move |b, dy| {
            let dx = b.backend.empty(&input, dy.dtype())?;
            b.backend.run(MaxPoolGradient { window, dy: &dy, choice: &choice, dx: &dx })?;
            b.add(slot, dx)
        }))
    }

    /// Each channel's mean over the image.
    ///
    /// `[N,H,W,C]` to `[N,C]`.
    ///
    /// ```
    #[doc = in_block!(x: [2, 8, 8, 3])]
    /// let y = cx.mean_pool(x)?;
    /// assert_eq!(y.dims(), [2, 3]);
    #[doc = end_block!()]
    /// ```
    pub fn mean_pool(&mut self, x: Value) -> Result<Value> {
        self.layer("mean-pool", None);
        let Value { array: x, slot, .. } = self.activation(x)?;
        let input: [usize; 4] = x.shape("a mean-pool's input")?;
        require!(input[1] * input[2] > 0, "cannot take the mean of empty images, {input:?}");
        let y = self.backend.empty(&[input[0], input[3]], x.dtype())?;
        self.backend.run(MeanPool { x: &x, y: &y })?;
        Ok(self.result(y, slot.is_some(), move |b, dy| {
            let dx = b.backend.empty(&input, dy.dtype())?;
            b.backend.run(MeanPoolGradient { dy: &dy, dx: &dx })?;
            b.add(slot, dx)
        }))
    }
}
