//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{Combine, Operator, Rearrange, Strides, SumMiddle};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, load};

fn through(view: Strides, x: &Tensor) -> Result<Tensor> {
    let sources = Tensor::from_iter((0..view.len()).map(|index| view.source(index) as i64), x.device())?;
    Ok(x.flatten_all()?.index_select(&sources, 0)?)
}

impl PortableForm for Rearrange<'_> {
    fn run_portable(&self) -> Result<()> {
        self.to.store(&through(self.view, &self.from.tensor()?)?)
    }
}

impl PortableForm for Combine<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { operator, x, other, view, y } = *self;
        let x = load(x)?.flatten_all()?;
        let other = through(view, &load(other)?)?;
        y.store(&match operator {
            Operator::Add => (x + other)?,
            Operator::Multiply => (x * other)?,
        })
    }
}

impl PortableForm for SumMiddle<'_> {
    fn run_portable(&self) -> Result<()> {
        self.out.store(&load(self.x)?.to_dtype(DType::F64)?.sum(1)?)
    }
}

pub(crate) const CASES: &[Case] = &[("permute and slice", rearrange), ("broadcast", broadcast)];

fn rearrange(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(3, 6), d.size(5, 40), 1 + d.below(3), d.size(9, 200)];
    let dtype = [d.dtype, d.dtype, DType::U8, DType::I64][d.below(4)];
    let from = &d.integers(&dims, dtype, 256)?;
    let mut order = [0, 1, 2, 3];
    order.swap(d.below(4), d.below(4));
    order.swap(d.below(3), d.below(3));
    let axis = d.below(4);
    let range = d.below(dims[axis])..dims[axis];
    let mut outputs = Vec::new();
    for view in [Strides::permuted(&dims, &order)?, Strides::narrowed(&dims, axis, range)?] {
        let to = d.integers(&[view.len()], dtype, 1)?;
        d.backend.run(Rearrange { from, view, to: &to })?;
        outputs.push(to);
    }
    Ok(outputs)
}

fn broadcast(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [1 + d.below(2), d.size(9, 140), d.size(9, 600)];
    let small = dims.map(|dim| if d.flip() { dim } else { 1 });
    let view = Strides::repeated(&small, &dims)?;
    let other = &if d.flip() { d.wide(&small)? } else { d.activation(&small)? };
    let repeated = d.typed(&dims, other.dtype())?;
    d.backend.run(Rearrange { from: other, view, to: &repeated })?;

    let x = &d.activation(&dims)?;
    let mut outputs = vec![repeated];
    for [outer, count, inner] in [dims, [dims[0] * dims[1], dims[2], 1]] {
        let out = d.wide(&[outer, inner])?;
        d.backend.run(SumMiddle { x: &x.reshape(&[outer, count, inner])?, out: &out })?;
        outputs.push(out);
    }
    let operator = if d.flip() { Operator::Add } else { Operator::Multiply };
    let y = d.over(x)?;
    d.backend.run(Combine { operator, x, other, view, y: &y })?;
    outputs.push(y);
    Ok(outputs)
}
