//! In Candle's own operations.

use candle_core::Tensor;

use super::{LayerNorm, LayerNormGradient, Standardised};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, load, rows, standardise, standardise_gradient};

impl Standardised<'_> {
    fn unit_and_gain(self) -> Result<[Tensor; 2]> {
        standardise(&rows(self.x)?, self.epsilon)
    }
}

impl PortableForm for LayerNorm<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, bias, y } = *self;
        let [unit, _] = of.unit_and_gain()?;
        y.store(&unit.broadcast_mul(&load(of.weight)?)?.broadcast_add(&load(bias)?)?)
    }
}

impl PortableForm for LayerNormGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, dy, dx, dweight, dbias } = *self;
        let [unit, gain] = of.unit_and_gain()?;
        let dy = rows(dy)?;
        dx.store(&standardise_gradient(&unit, &gain, &dy.broadcast_mul(&load(of.weight)?)?)?)?;
        dbias.map_or(Ok(()), |dbias| add(dbias, &dy.sum(0)?))?;
        dweight.map_or(Ok(()), |dweight| add(dweight, &(dy * unit)?.sum(0)?))
    }
}
