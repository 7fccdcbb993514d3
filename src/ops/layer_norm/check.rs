//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use super::{LayerNorm, LayerNormGradient};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add, load, rows, standardise, standardise_gradient};
use crate::ops::row_norm::RowNorm;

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

pub(crate) const CASES: &[Case] = &[("layer norm", layer_norm)];

pub(crate) const LAYERS: &[Case] = &[
    ("layer norm, 1,576 rows of 768", |d| both_passes(d, [1576, 768])),
    ("layer norm, 16 rows of 1,280", |d| both_passes(d, [16, 1280])),
];

fn layer_norm(d: &mut Draw) -> Result<Vec<Array>> {
    // In a row of few elements, the gradient is all rounding.
    let dims = [d.size(40, 200), 8 + d.size(40, 400)];
    both_passes(d, dims)
}

fn both_passes(d: &mut Draw, dims: [usize; 2]) -> Result<Vec<Array>> {
    // A mean that is far from zero shows a variance that was taken from the plain sum of squares.
    let x = &d.filled(&dims, d.dtype, |key, index| key.below(index, 16) as f32 / 4.0 + 30.0)?;
    let of = RowNorm { x, weight: &d.wide(&dims[1..])?, epsilon: 1e-2 };
    let dy = &d.activation(&dims)?;
    let dx = d.over(dy)?;
    let dweight = d.optional_sums(&dims[1..])?;
    let dbias = d.optional_sums(&dims[1..])?;
    d.backend.run(LayerNormGradient { of, dy, dx: &dx, dweight: dweight.as_ref(), dbias: dbias.as_ref() })?;
    let y = d.over(x)?;
    d.backend.run(LayerNorm { of, bias: &d.wide(&dims[1..])?, y: &y })?;
    Ok([y, dx].into_iter().chain(dweight).chain(dbias).collect())
}
