//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{Gate, Moments, Norm, NormBackward, NormGradient, NormGradientSums, Normalize, Statistics};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add, keep_where, load, relu, rows};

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

pub(crate) const CASES: &[Case] = &[("batch statistics", statistics), ("batch norm", normalize)];

pub(crate) const LAYERS: &[Case] =
    &[("batch statistics, 100,352 rows of 64", |d| statistics_of(d, 100_352, 64))];

fn statistics(d: &mut Draw) -> Result<Vec<Array>> {
    let rows = 1 + d.size(40, 3000);
    let channels = d.size(20, 150);
    statistics_of(d, rows, channels)
}

fn statistics_of(d: &mut Draw, rows: usize, channels: usize) -> Result<Vec<Array>> {
    let centre = if d.dtype == DType::F32 { 300.0 } else { 3.0 };
    let x = d.filled(&[rows, channels], d.dtype, |key, index| centre + key.normal(index))?;
    let sums = d.backend.zeros(&[2, channels], DType::F64)?;
    let mean = d.wide(&[channels])?;
    let variance = d.wide(&[channels])?;
    for part in [0..rows / 2, rows / 2..rows] {
        d.backend.run(Moments { x: &x.narrow(part)?, sums: &sums })?;
    }
    d.backend.run(Statistics { sums: &sums, count: rows, mean: &mean, variance: &variance })?;
    Ok(vec![mean, variance])
}

fn normalize(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(40, 2000), d.size(20, 150)];
    let row = &dims[1..];
    let mean = d.wide(row)?;
    let variance = d.positive(row)?;
    let weight = d.wide(row)?;
    let bias = d.positive(row)?;
    let norm = Norm { mean: &mean, variance: &variance, weight: &weight, bias: &bias, epsilon: 1e-5 };
    let x = d.activation(&dims)?;
    let residual = Some(d.activation(&dims)?).filter(|_| d.flip());
    let y = d.over(&x)?;
    d.backend.run(Normalize { x: &x, norm, residual: residual.as_ref(), relu: d.flip(), y: &y })?;

    let x = d.activation(&dims)?;
    let dy = d.activation(&dims)?;
    let output = d.activation(&dims)?;
    let gate = [Gate::Open, Gate::Recomputed, Gate::Output(&output)][d.below(3)];
    let sums = d.typed(&[2, dims[1]], DType::F64)?;
    let of = NormBackward { x: &x, dy: &dy, norm, gate, sums: &sums };
    let (first, second) = if d.flip() { (&x, &dy) } else { (&dy, &x) };
    let dx = d.over(first)?;
    let dresidual = Some(d.over(second)?).filter(|_| d.flip());
    d.backend.run(NormGradientSums(of))?;
    d.backend.run(NormGradient { of, count: dims[0] + 1, dx: &dx, dresidual: dresidual.as_ref() })?;
    Ok([y, sums, dx].into_iter().chain(dresidual).collect())
}
