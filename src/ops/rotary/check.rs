//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::Rotate;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, load, times};

impl PortableForm for Rotate<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { frequencies, first, inverse, x, y } = *self;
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

pub(crate) const CASES: &[Case] = &[("rotary embedding", rotation)];

fn rotation(d: &mut Draw) -> Result<Vec<Array>> {
    let pairs = d.size(9, 64);
    let heads = 1 + d.below(3);
    let dims = [1 + d.below(3), d.size(9, 150), 2 * pairs * heads];
    let frequencies: Vec<f32> = (0..pairs).map(|pair| 0.8f32.powi(pair as i32)).collect();
    let first = d.below(2000);
    let inverse = d.flip();
    let x = d.activation(&dims)?;
    let y = d.over(&x)?;
    d.backend.run(Rotate { frequencies: &frequencies, first, inverse, x: &x, y: &y })?;
    Ok(vec![y])
}
