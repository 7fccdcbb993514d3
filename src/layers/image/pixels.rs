//! A batch's images to `[N,H,W,3]` activations.

use candle_core::DType;

use crate::error::require;
use crate::ops::Backend;
use crate::ops::pixels::Pixels;
use crate::solver::Keep;
use crate::{Context, Error, Result, Value};

/// The shape of a batch's `images` as activations. `taker` is what an error calls the layer.
pub(super) fn image_dims(images: &Value, taker: &str) -> Result<[usize; 4]> {
    match (images.dtype(), images.dims(), images.slot) {
        (DType::U8, &[n, h, w, 3], None) | (DType::F32, &[n, 3, h, w], None) => Ok([n, h, w, 3]),
        _ => Err(Error::Model(format!(
            "{taker} takes input images, u8 [N,H,W,3] or f32 [N,3,H,W], not {images:?}"
        ))),
    }
}

/// For each channel, what turns a byte into `(byte / 255 - mean) / deviation`.
pub(super) fn scale_and_shift(mean: [f32; 3], deviation: [f32; 3]) -> [[f32; 3]; 2] {
    let shift = std::array::from_fn(|channel| -mean[channel] / deviation[channel]);
    [deviation.map(|deviation| 1.0 / (255.0 * deviation)), shift]
}

impl Context<'_> {
    /// A batch's images as channels-last activations.
    ///
    /// u8 `[N,H,W,3]` becomes `(byte / 255 - mean) / deviation`. f32 `[N,3,H,W]` keeps its values.
    ///
    /// ```no_run
    #[doc = in_block!(images: u8 [2, 16, 16, 3])]
    /// let x = cx.pixels(images, [0.5; 3], [0.5; 3])?;
    /// assert_eq!(x.dims(), [2, 16, 16, 3]);
    #[doc = end_block!()]
    /// ```
    pub fn pixels(&mut self, images: Value, mean: [f32; 3], deviation: [f32; 3]) -> Result<Value> {
        let dims = image_dims(&images, "`pixels`")?;
        let [scale, shift] = scale_and_shift(mean, deviation);
        require!(
            scale.iter().chain(&shift).all(|factor| factor.is_finite()),
            "cannot normalise images by a mean of {mean:?} and a deviation of {deviation:?}"
        );
        self.layer("pixels", None);
        let dtype = self.dtype();
        let convert = move |backend: &Backend| {
            let to = backend.empty(&dims, dtype)?;
            backend.run(Pixels { from: &images.array, scale, shift, to: &to }).map(|()| to)
        };
        let x = self.output(convert(self.backend)?, false);
        Ok(if self.keep().is_some_and(|keep| keep != Keep::All) { x.redone_by(convert) } else { x })
    }
}
