//! In Candle's own operations.

use super::{LayerNorm, LayerNormGradient};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, load, rows, standardise, standardise_gradient};

impl PortableForm for LayerNorm<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, bias, y } = *self;
        let [unit, _] = standardise(&rows(of.x)?, of.epsilon)?;
        y.store(&unit.broadcast_mul(&load(of.weight)?)?.broadcast_add(&load(bias)?)?)
    }
}

impl PortableForm for LayerNormGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, dy, dx, dweight, dbias } = *self;
        let [unit, gain] = standardise(&rows(of.x)?, of.epsilon)?;
        let dy = rows(dy)?;
        dx.store(&standardise_gradient(&unit, &gain, &dy.broadcast_mul(&load(of.weight)?)?)?)?;
        dbias.map_or(Ok(()), |dbias| add(dbias, &dy.sum(0)?))?;
        dweight.map_or(Ok(()), |dweight| add(dweight, &(dy * unit)?.sum(0)?))
    }
}
