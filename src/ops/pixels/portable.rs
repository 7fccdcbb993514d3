//! In Candle's own operations.

use candle_core::{DType, Tensor};

use super::Pixels;
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::load;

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
