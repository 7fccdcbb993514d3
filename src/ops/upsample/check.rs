//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.
//!
//! The reference is a product with a matrix of weights along each axis.

use candle_core::Tensor;

use super::{Resample, Sampling};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, load};

impl PortableForm for Resample<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { sampling, from, to } = *self;
        let mut images = load(from)?;
        for axis in [1, 2] {
            let small = from.dims()[axis].min(to.dims()[axis]);
            let large = small * sampling.factor;
            let weights =
                (0..small * large).map(|index| sampling.weight(index % large, index / large, small));
            let weights = Tensor::from_iter(weights, images.device())?.reshape((small, large))?;
            let weights = if sampling.backward { weights.t()? } else { weights };
            images =
                images.transpose(axis, 3)?.contiguous()?.broadcast_matmul(&weights)?.transpose(axis, 3)?;
        }
        to.store(&images)
    }
}

pub(crate) const CASES: &[Case] = &[("upsampling", upsample)];

fn upsample(d: &mut Draw) -> Result<Vec<Array>> {
    let factor = 1 + d.below(3);
    let small = [1 + d.below(2), 1 + d.below(7), d.size(7, 20), d.size(9, 70)];
    let large = [small[0], small[1] * factor, small[2] * factor, small[3]];
    let mut outputs = Vec::new();
    for (backward, from, to) in [(false, small, large), (true, large, small)] {
        let sampling = Sampling { factor, bilinear: d.flip(), backward };
        let to = d.output(&to)?;
        d.backend.run(Resample { sampling, from: &d.activation(&from)?, to: &to })?;
        outputs.push(to);
    }
    Ok(outputs)
}
