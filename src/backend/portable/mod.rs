//! What the portable forms share: small steps in Candle's own operations.

pub(crate) mod patches;

use candle_core::{DType, Tensor};

pub(crate) use super::operation::PortableForm;
use crate::Result;
use crate::backend::array::{Array, Matrix};
use crate::backend::total;

/// A copy in f32, so that an output may overwrite the input it came from.
pub(crate) fn load(array: &Array) -> Result<Tensor> {
    Ok(array.tensor()?.force_contiguous()?.to_dtype(DType::F32)?)
}

pub(crate) fn rows(array: &Array) -> Result<Tensor> {
    Ok(load(array)?.reshape((array.height(), array.width()))?)
}

pub(crate) fn matrix(view: Matrix) -> Result<Tensor> {
    let stored = rows(view.array)?.narrow(1, view.first_column, view.columns)?;
    Ok(if view.transposed { stored.t()? } else { stored }.contiguous()?)
}

/// The matrix `x` cut into four equal blocks of columns, as a recurrent cell's gates lie.
pub(crate) fn column_blocks(x: &Tensor) -> Result<[Tensor; 4]> {
    let blocks = x.chunk(4, 1)?;
    Ok(std::array::from_fn(|index| blocks[index].clone()))
}

pub(crate) fn times(x: &Tensor, factor: f32) -> Result<Tensor> {
    Ok((x * f64::from(factor))?)
}

/// `to += values`, summed in `values`' type.
pub(crate) fn add(to: &Array, values: &Tensor) -> Result<()> {
    to.store(&(to.tensor()?.to_dtype(values.dtype())? + values.reshape(to.dims())?)?)
}

pub(crate) fn add_total(totals: &Array, index: usize, terms: &Tensor) -> Result<()> {
    add(&totals.narrow(index..index + 1)?, &terms.to_dtype(DType::F64)?.sum_all()?)
}

/// `x` where `condition` holds and zero elsewhere, even where `x` is not finite.
pub(crate) fn keep_where(condition: &Tensor, x: &Tensor) -> Result<Tensor> {
    Ok(condition.broadcast_as(x.shape())?.where_cond(x, &x.zeros_like()?)?)
}

/// Candle's own `relu` turns a NaN into zero.
pub(crate) fn relu(x: &Tensor) -> Result<Tensor> {
    Ok(x.lt(0.0)?.where_cond(&x.zeros_like()?, x)?)
}

pub(crate) fn sigmoid(x: &Tensor) -> Result<Tensor> {
    Ok((x.neg()?.exp()? + 1.0)?.recip()?)
}

/// The matrix `x` with a mean of zero and a variance of one in each row, and the factors that made it so.
pub(crate) fn standardise(x: &Tensor, epsilon: f32) -> Result<[Tensor; 2]> {
    let x = x.to_dtype(DType::F64)?;
    let centred = x.broadcast_sub(&x.mean_keepdim(1)?)?;
    let gain = (centred.sqr()?.mean_keepdim(1)? + f64::from(epsilon))?.sqrt()?.recip()?;
    Ok([centred.broadcast_mul(&gain)?.to_dtype(DType::F32)?, gain.to_dtype(DType::F32)?])
}

/// The backward of [`standardise`], from its results.
pub(crate) fn standardise_gradient(unit: &Tensor, gain: &Tensor, dunit: &Tensor) -> Result<Tensor> {
    let along = unit.broadcast_mul(&(dunit * unit)?.mean_keepdim(1)?)?;
    Ok((dunit.broadcast_sub(&dunit.mean_keepdim(1)?)? - along)?.broadcast_mul(gain)?)
}

/// `active` in the rows that the mask leaves in, and `idle` in the others.
pub(crate) fn choose(mask: Option<&Array>, active: &Tensor, idle: &Tensor) -> Result<Tensor> {
    let Some(mask) = mask else { return Ok(active.clone()) };
    let live = mask.tensor()?.reshape(((), 1))?.ne(0u32)?;
    Ok(live.broadcast_as(active.shape())?.where_cond(active, idle)?)
}

/// Ids made safe to index with, and two `[n,1]` masks: those to use, and those out of range.
pub(crate) fn usable(ids: &Array, bound: usize, skip: Option<u32>) -> Result<[Tensor; 3]> {
    let ids = ids.tensor()?.flatten_all()?;
    let wanted = skip.map_or(ids.ge(0u32), |skip| ids.ne(skip))?;
    let used = ids.lt(bound as u32)?.minimum(&wanted)?;
    Ok([keep_where(&used, &ids)?, used.unsqueeze(1)?, (wanted - &used)?.unsqueeze(1)?])
}

pub(crate) fn flag(totals: &Array, bad: &Tensor) -> Result<()> {
    let flag = totals.narrow(total::BAD_IDS..total::BAD_IDS + 1)?;
    flag.store(&load(&flag)?.maximum(&bad.max(0)?.to_dtype(DType::F32)?)?)
}
