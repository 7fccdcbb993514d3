//! In Candle's own operations, as a product with a matrix of weights along each axis.

use candle_core::Tensor;

use super::Resample;
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::load;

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
