//! In Candle's own operations.

use candle_core::Tensor;

use super::{RmsNorm, RmsNormGradient};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, load, rows};
use crate::ops::row_norm::RowNorm;

/// `x` times each row's `1 / sqrt(mean(x²) + epsilon)`, and that factor.
fn normalised(of: RowNorm) -> Result<[Tensor; 2]> {
    let x = rows(of.x)?;
    let gain = (x.sqr()?.mean_keepdim(1)? + f64::from(of.epsilon))?.sqrt()?.recip()?;
    Ok([x.broadcast_mul(&gain)?, gain])
}

impl PortableForm for RmsNorm<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, y } = *self;
        y.store(&normalised(of)?[0].broadcast_mul(&load(of.weight)?)?)
    }
}

impl PortableForm for RmsNormGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, dy, dx, dweight } = *self;
        let [unit, gain] = normalised(of)?;
        let dy = rows(dy)?;
        let dunit = dy.broadcast_mul(&load(of.weight)?)?;
        let along = unit.broadcast_mul(&(&dunit * &unit)?.mean_keepdim(1)?)?;
        dx.store(&(dunit - along)?.broadcast_mul(&gain)?)?;
        dweight.map_or(Ok(()), |dweight| add(dweight, &(dy * unit)?.sum(0)?))
    }
}
