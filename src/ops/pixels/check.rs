//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::Pixels;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, load};

impl PortableForm for Pixels<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { from, scale, shift, to } = *self;
        let values = load(from)?;
        if from.dtype() != DType::U8 {
            return to.store(&values.permute((0, 2, 3, 1))?);
        }
        let [scale, shift] = [scale, shift].map(|row| Tensor::new(&row, values.device()));
        to.store(&values.broadcast_mul(&scale?)?.broadcast_add(&shift?)?)
    }
}

pub(crate) const CASES: &[Case] = &[("pixels", pixels)];

fn pixels(d: &mut Draw) -> Result<Vec<Array>> {
    let n = d.size(3, 6);
    let h = d.size(9, 90);
    let w = d.size(9, 90);
    let sources = [d.integers(&[n, h, w, 3], DType::U8, 256)?, d.wide(&[n, 3, h, w])?];
    let convert = |from: &Array| {
        let to = d.output(&[n, h, w, 3])?;
        d.backend.run(Pixels { from, scale: [0.01, 0.02, 0.03], shift: [-1.0, -2.0, -3.0], to: &to })?;
        Ok(to)
    };
    sources.iter().map(convert).collect()
}
