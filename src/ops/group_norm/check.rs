//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::Tensor;

use super::{GroupNorm, GroupNormGradient, Groups};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add, load, standardise, standardise_gradient};

impl Groups<'_> {
    /// A tensor of the size of `x`, with a row for each group of each image.
    fn by_group(self, tensor: &Tensor) -> Result<Tensor> {
        let planes = tensor.reshape(self.x.dims())?.transpose(1, 2)?;
        Ok(planes.reshape(((), self.size() * self.positions()))?)
    }

    /// The opposite of [`Self::by_group`].
    fn by_position(self, rows: &Tensor) -> Result<Tensor> {
        Ok(rows.reshape(((), self.x.width(), self.positions()))?.transpose(1, 2)?.contiguous()?)
    }
}

impl PortableForm for GroupNorm<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, bias, epsilon, y } = *self;
        let x = of.by_group(&load(of.x)?)?;
        let [unit, gain] = standardise(&x, epsilon)?;
        of.statistics.store(&Tensor::cat(&[x.mean_keepdim(1)?, gain], 1)?)?;
        y.store(&of.by_position(&unit)?.broadcast_mul(&load(of.weight)?)?.broadcast_add(&load(bias)?)?)
    }
}

impl PortableForm for GroupNormGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, dy, dx, dweight, dbias } = *self;
        let statistics = load(of.statistics)?.reshape(((), 2))?;
        let gain = statistics.narrow(1, 1, 1)?;
        let unit =
            of.by_group(&load(of.x)?)?.broadcast_sub(&statistics.narrow(1, 0, 1)?)?.broadcast_mul(&gain)?;
        let dy = load(dy)?.reshape(of.x.dims())?;
        let dunit = of.by_group(&dy.broadcast_mul(&load(of.weight)?)?)?;
        dx.store(&of.by_position(&standardise_gradient(&unit, &gain, &dunit)?)?)?;
        dbias.map_or(Ok(()), |dbias| add(dbias, &dy.sum((0, 1))?))?;
        dweight.map_or(Ok(()), |dweight| add(dweight, &(dy * of.by_position(&unit)?)?.sum((0, 1))?))
    }
}

pub(crate) const CASES: &[Case] = &[("group norm", group_norm)];

fn group_norm(d: &mut Draw) -> Result<Vec<Array>> {
    let images = 1 + d.below(3);
    let groups = 1 + d.below(3);
    let channels = groups * d.size(9, 12);
    // In a group of few elements, the gradient is all rounding.
    let dims = [images, 8 + d.size(40, 1700), channels];
    let x = &d.filled(&dims, d.dtype, |key, index| key.below(index, 16) as f32 / 4.0 + 6.0)?;
    let statistics = d.wide(&[images, groups, 2])?;
    let of = Groups { x, weight: &d.wide(&[channels])?, statistics: &statistics };
    let own_x = &d.backend.copy(x, d.dtype)?;
    let y = d.over(own_x)?;
    let bias = &d.wide(&[channels])?;
    d.backend.run(GroupNorm { of: Groups { x: own_x, ..of }, bias, epsilon: 1e-2, y: &y })?;

    let dy = &d.activation(&dims)?;
    let dx = d.over(dy)?;
    let dweight = d.optional_sums(&[channels])?;
    let dbias = d.optional_sums(&[channels])?;
    d.backend.run(GroupNormGradient { of, dy, dx: &dx, dweight: dweight.as_ref(), dbias: dbias.as_ref() })?;
    Ok([y, dx, statistics].into_iter().chain(dweight).chain(dbias).collect())
}
