//! In Candle's own operations.

use candle_core::{DType, Tensor};

use super::{Gate, Moments, Norm, NormBackward, NormGradient, NormGradientSums, Normalize, Statistics};
use crate::Result;
use crate::backend::portable::{add, keep_where, load, relu, rows};
use crate::backend::{Array, PortableForm};

/// Adds the column sums of two matrices to the two rows of `sums`.
fn add_sums(sums: &Array, first: &Tensor, second: &Tensor) -> Result<()> {
    add(sums, &Tensor::stack(&[first, second], 0)?.to_dtype(DType::F64)?.sum(1)?)
}

impl PortableForm for Moments<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { x, sums } = *self;
        let x = rows(x)?.to_dtype(DType::F64)?;
        add_sums(sums, &x, &x.sqr()?)
    }
}

impl PortableForm for Statistics<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { sums, count, mean, variance } = *self;
        let means = (sums.tensor()? / count as f64)?;
        mean.store(&means.get(0)?)?;
        variance.store(&relu(&(means.get(1)? - means.get(0)?.sqr()?)?)?)
    }
}

fn inverse_deviation(norm: Norm) -> Result<Tensor> {
    Ok((load(norm.variance)? + f64::from(norm.epsilon))?.sqrt()?.recip()?)
}

fn scale(norm: Norm) -> Result<Tensor> {
    Ok((load(norm.weight)? * inverse_deviation(norm)?)?)
}

fn apply(norm: Norm, x: &Array) -> Result<Tensor> {
    let scale = scale(norm)?;
    let shift = (load(norm.bias)? - (load(norm.mean)? * &scale)?)?;
    Ok(rows(x)?.broadcast_mul(&scale)?.broadcast_add(&shift)?)
}

impl PortableForm for Normalize<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { x, norm, residual, y, .. } = *self;
        let mut sum = apply(norm, x)?;
        if let Some(residual) = residual {
            sum = (sum + rows(residual)?)?;
        }
        y.store(&if self.relu { relu(&sum)? } else { sum })
    }
}

/// The gated gradient, and the standardised input.
fn terms(of: NormBackward) -> Result<(Tensor, Tensor)> {
    let dy = rows(of.dy)?;
    let gated = match of.gate {
        Gate::Open => dy,
        Gate::Recomputed => keep_where(&apply(of.norm, of.x)?.gt(0.0)?, &dy)?,
        Gate::Output(y) => keep_where(&rows(y)?.gt(0.0)?, &dy)?,
    };
    let centred = rows(of.x)?.broadcast_sub(&load(of.norm.mean)?)?;
    Ok((gated, centred.broadcast_mul(&inverse_deviation(of.norm)?)?))
}

impl PortableForm for NormGradientSums<'_> {
    fn run_portable(&self) -> Result<()> {
        let of = self.0;
        let (gated, standard) = terms(of)?;
        add_sums(of.sums, &gated, &(&gated * standard)?)
    }
}

impl PortableForm for NormGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, count, dx, dresidual } = *self;
        let (gated, standard) = terms(of)?;
        let means = (load(of.sums)? / count as f64)?;
        let centred = (gated.broadcast_sub(&means.get(0)?)? - standard.broadcast_mul(&means.get(1)?)?)?;
        dx.store(&centred.broadcast_mul(&scale(of.norm)?)?)?;
        dresidual.map_or(Ok(()), |out| out.store(&gated))
    }
}
