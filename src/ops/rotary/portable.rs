//! In Candle's own operations.

use candle_core::{DType, Tensor};

use super::{Rotate, Rotation};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{load, times};

impl PortableForm for Rotate<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { rotation, x, y } = *self;
        let Rotation { frequencies, first, inverse } = rotation;
        let [batch, steps, _] = x.shape("a rotation's input")?;
        let half = frequencies.len();
        let x = load(x)?;
        let positions =
            Tensor::arange(first as u32, (first + steps) as u32, x.device())?.to_dtype(DType::F32)?;
        let angles =
            positions.reshape((steps, 1, 1))?.broadcast_mul(&Tensor::new(frequencies, x.device())?)?;
        let sin = times(&angles.sin()?, if inverse { -1.0 } else { 1.0 })?;
        let cos = angles.cos()?;
        let halves = x.reshape((batch, steps, (), 2 * half))?.chunk(2, 3)?;
        let low = (halves[0].broadcast_mul(&cos)? - halves[1].broadcast_mul(&sin)?)?;
        let high = (halves[1].broadcast_mul(&cos)? + halves[0].broadcast_mul(&sin)?)?;
        y.store(&Tensor::cat(&[low, high], 3)?)
    }
}
