//! In Candle's own operations.

use candle_core::{Device, Tensor};

use super::{Activate, ActivateGradient, Dropout, Function};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{keep_where, load, relu, times};

impl PortableForm for Activate<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { function, x, y } = *self;
        y.store(&match function {
            Function::Relu => relu(&load(x)?)?,
            Function::Tanh => load(x)?.tanh()?,
        })
    }
}

impl PortableForm for ActivateGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { function, y, dy, dx } = *self;
        dx.store(&match function {
            Function::Relu => keep_where(&load(y)?.gt(0.0)?, &load(dy)?)?,
            Function::Tanh => (load(dy)? * (1.0 - load(y)?.sqr()?)?)?,
        })
    }
}

impl PortableForm for Dropout<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { key, rate, x, y } = *self;
        let kept = (0..x.len() as u64).map(|index| u8::from(key.uniform(index) >= rate));
        let kept = Tensor::from_iter(kept, &Device::Cpu)?.reshape(x.dims())?;
        y.store(&keep_where(&kept, &times(&load(x)?, 1.0 / (1.0 - rate))?)?)
    }
}
