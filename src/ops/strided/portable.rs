//! In Candle's own operations.

use candle_core::{DType, Tensor};

use super::{Combine, Operator, Rearrange, Strides, SumMiddle};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::load;

fn through(view: Strides, x: &Tensor) -> Result<Tensor> {
    let sources = Tensor::from_iter((0..view.len()).map(|index| view.source(index) as i64), x.device())?;
    Ok(x.flatten_all()?.index_select(&sources, 0)?)
}

impl PortableForm for Rearrange<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { from, view, to } = *self;
        to.store(&through(view, &from.tensor()?)?)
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
        let Self { x, out } = *self;
        out.store(&load(x)?.to_dtype(DType::F64)?.sum(1)?)
    }
}
