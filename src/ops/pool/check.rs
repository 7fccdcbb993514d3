//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::patches::{fold, unfold};
use crate::backend::portable::{PortableForm, keep_where, load, rows};
use crate::backend::{Array, Window};

impl PortableForm for MaxPool<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { window, x, signs, y, choice } = *self;
        let [plain, turned] =
            [unfold(window, x, f32::NEG_INFINITY)?, unfold(window, x, f32::INFINITY)?.neg()?];
        let is_turned = signs.map_or_else(|| Ok(Tensor::new(1_f32, plain.device())?), load)?.lt(0.0)?;
        let patches = is_turned.broadcast_as(plain.shape())?.where_cond(&turned, &plain)?;
        let mut best = patches.get_on_dim(1, 0)?;
        let mut chosen = best.zeros_like()?;
        for cell in 1..window.size * window.size {
            let value = patches.get_on_dim(1, cell)?;
            let wins = value.gt(&best)?.maximum(&value.ne(&value)?)?;
            chosen = wins.where_cond(&(chosen.zeros_like()? + cell as f64)?, &chosen)?;
            best = wins.where_cond(&value, &best)?;
        }
        y.store(&is_turned.broadcast_as(best.shape())?.where_cond(&best.neg()?, &best)?)?;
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
        self.y.store(&load(self.x)?.mean((1, 2))?)
    }
}

impl PortableForm for MeanPoolGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { dy, dx } = *self;
        let share = (load(dy)? * (dy.len() as f64 / dx.len() as f64))?;
        dx.store(&share.unsqueeze(1)?.unsqueeze(1)?.broadcast_as(dx.dims())?)
    }
}

pub(crate) const CASES: &[Case] = &[("pooling", pooling)];

fn pooling(d: &mut Draw) -> Result<Vec<Array>> {
    let window = Window { size: 2 + d.below(2), stride: 1 + d.below(3), padding: d.below(2) };
    let n = d.size(3, 5);
    let h = 2 + d.size(9, 30);
    let w = 2 + d.size(9, 30);
    let c = d.size(20, 90);
    let y_dims = [n, window.positions(h), window.positions(w), c];
    // Few distinct values, so that windows tie.
    let x = d.integers(&[n, h, w, c], d.dtype, 6)?;
    let dy = d.activation(&y_dims)?;
    let y = d.output(&y_dims)?;
    let choice = d.integers(&y_dims, DType::U8, 9)?;
    let dx = d.output(x.dims())?;
    let signs = d.flip().then(|| d.wide(&[c])).transpose()?;
    d.backend.run(MaxPool { window, x: &x, signs: signs.as_ref(), y: &y, choice: &choice })?;
    d.backend.run(MaxPoolGradient { window, dy: &dy, choice: &choice, dx: &dx })?;
    let mean = d.output(&[n, c])?;
    let spread = d.output(x.dims())?;
    d.backend.run(MeanPool { x: &x, y: &mean })?;
    d.backend.run(MeanPoolGradient { dy: &d.activation(&[n, c])?, dx: &spread })?;
    Ok(vec![y, choice, dx, mean, spread])
}
