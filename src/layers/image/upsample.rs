//! `[N,H,W,C]` to `[N, H * factor, W * factor, C]`.

use crate::error::require;
use crate::ops::upsample::{Resample, Sampling};
use crate::ops::{Array, Backend};
use crate::solver::Keep;
use crate::{Context, Result, Value};

fn resample(backend: &Backend, sampling: Sampling, from: &Array, dims: [usize; 4]) -> Result<Array> {
    let to = backend.empty(&dims, from.dtype())?;
    backend.run(Resample { sampling, from, to: &to }).map(|()| to)
}

impl Context<'_> {
    /// Repeats each pixel `factor` times down and across, as `torch.nn.Upsample`.
    ///
    /// `[N,H,W,C]` to `[N, H * factor, W * factor, C]`.
    ///
    /// ```no_run
    #[doc = in_block!(x: [2, 4, 4, 3])]
    /// let y = cx.upsample_nearest(x, 2)?;
    /// assert_eq!(y.dims(), [2, 8, 8, 3]);
    #[doc = end_block!()]
    /// ```
    pub fn upsample_nearest(&mut self, x: Value, factor: usize) -> Result<Value> {
        self.upsample(x, Sampling { factor, bilinear: false, backward: false })
    }

    /// As [`Self::upsample_nearest`], but blends the nearest four pixels: PyTorch's `"bilinear"`, whose
    /// corners are not aligned.
    pub fn upsample_bilinear(&mut self, x: Value, factor: usize) -> Result<Value> {
        self.upsample(x, Sampling { factor, bilinear: true, backward: false })
    }

    fn upsample(&mut self, x: Value, sampling: Sampling) -> Result<Value> {
        require!(sampling.factor > 0, "cannot upsample by a factor of 0");
        let small @ [images, height, width, channels] = x.array.shape("an upsampling's input")?;
        let [height, width] = [height, width].map(|side| side.saturating_mul(sampling.factor));
        let large = [images, height, width, channels];
        self.layer("upsample", None);
        let x = self.activation(x)?;
        let slot = x.slot;
        let y = resample(self.backend, sampling, &x.array, large)?;
        let y = self.result(y, slot.is_some(), move |b, dy| {
            let dx = resample(b.backend, Sampling { backward: true, ..sampling }, &dy, small)?;
            drop(dy);
            b.add(slot, dx)
        });
        if self.keep().is_none_or(|keep| keep == Keep::All) {
            return Ok(y);
        }
        // The input is the smaller thing to keep.
        let input = x.saved();
        Ok(y.redone_by(move |backend| resample(backend, sampling, &input.clone()(backend)?, large)))
    }
}
