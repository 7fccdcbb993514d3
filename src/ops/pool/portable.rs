//! In Candle's own operations.

use candle_core::Tensor;

use super::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::patches::{fold, unfold};
use crate::backend::portable::{keep_where, load, rows};

impl PortableForm for MaxPool<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { window, x, y, choice } = *self;
        let patches = unfold(window, x, f32::NEG_INFINITY)?;
        let mut best = patches.get_on_dim(1, 0)?;
        let mut chosen = best.zeros_like()?;
        for cell in 1..window.size * window.size {
            let value = patches.get_on_dim(1, cell)?;
            let wins = value.gt(&best)?.maximum(&value.ne(&value)?)?;
            chosen = wins.where_cond(&(chosen.zeros_like()? + cell as f64)?, &chosen)?;
            best = wins.where_cond(&value, &best)?;
        }
        y.store(&best)?;
        choice.store(&chosen)
    }
}

impl PortableForm for MaxPoolGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { window, dy, choice, dx } = *self;
        let dy = rows(dy)?;
        let choice = rows(choice)?;
        let shares = (0..window.size * window.size).map(|cell| keep_where(&choice.eq(cell as f64)?, &dy));
        dx.store(&fold(window, &Tensor::stack(&shares.collect::<Result<Vec<_>>>()?, 1)?, dx)?)
    }
}

impl PortableForm for MeanPool<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { x, y } = *self;
        y.store(&load(x)?.mean((1, 2))?)
    }
}

impl PortableForm for MeanPoolGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { dy, dx } = *self;
        let share = (load(dy)? * (dy.len() as f64 / dx.len() as f64))?;
        dx.store(&share.unsqueeze(1)?.unsqueeze(1)?.broadcast_as(dx.dims())?)
    }
}
