//! Dropout whose masks follow from the trainer's seed, the step and each element's place in the whole batch.

use std::cell::Cell;

use candle_core::{ModuleT, Result, Tensor, bail};

use super::attach::attach;
use crate::random::Key;

thread_local! {
    /// Those of the module that this thread is running.
    static MASKS: Cell<Option<Masks>> = const { Cell::new(None) };
}

/// Where one pass of a module gets its masks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Masks {
    key: Key,
    /// The micro-batch's place in the whole batch.
    first_row: usize,
    rows: usize,
    /// Whether each element is scaled by its own factor instead. Two such masks never agree by chance.
    graded: bool,
    drawn: u64,
}

/// Puts back the thread's earlier masks, however a pass ends.
struct Scope(Option<Masks>);

impl Drop for Scope {
    fn drop(&mut self) {
        MASKS.set(self.0);
    }
}

impl Masks {
    /// For these `rows` of a batch, taken to be outermost in every tensor. The planner checks that before it cuts one.
    pub(crate) fn new(key: Key, rows: std::ops::Range<usize>) -> Self {
        Self { key, first_row: rows.start, rows: rows.len().max(1), graded: false, drawn: 0 }
    }

    /// For checking a module, where a zero would hide whatever it multiplies.
    pub(crate) fn graded(rows: std::ops::Range<usize>) -> Self {
        Self { graded: true, ..Self::new(Key::new(0), rows) }
    }

    /// Calls `work`, in which this thread's dropouts take these masks.
    pub(crate) fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let _scope = Scope(MASKS.replace(Some(self)));
        work()
    }

    /// `None` outside a trainer's module.
    fn next(elements: usize, rate: f32) -> Option<Mask> {
        let masks = MASKS.get()?;
        MASKS.set(Some(Self { drawn: masks.drawn + 1, ..masks }));
        let before = (elements / masks.rows) as u64 * masks.first_row as u64;
        Some(Mask { key: masks.key.child(masks.drawn).skip(before), rate, graded: masks.graded })
    }
}

#[derive(Clone, Copy)]
struct Mask {
    key: Key,
    rate: f32,
    graded: bool,
}

impl Mask {
    fn apply(self, x: &Tensor) -> Result<Tensor> {
        let draws = (0..x.elem_count() as u64).map(|index| self.key.uniform(index));
        let gain = 1.0 / (1.0 - self.rate);
        let factors: Vec<f32> = if self.graded {
            draws.map(|draw| draw + 0.5).collect()
        } else {
            draws.map(|draw| if draw < self.rate { 0.0 } else { gain }).collect()
        };
        x * Tensor::from_vec(factors, x.shape(), x.device())?.to_dtype(x.dtype())?
    }
}

/// Zeroes each element with probability `drop_p`, and scales the rest to keep the mean.
///
/// In a [`Foreign`](crate::layers::Foreign) module the mask is not kept, a recomputed pass repeats it, and a
/// micro-batch gets its rows of the whole batch's. Anywhere else this is Candle's own dropout.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&drop_p) {
        bail!("a dropout rate must be at least 0 and below 1, not {drop_p}");
    }
    if drop_p == 0.0 {
        return Ok(xs.clone());
    }
    let Some(mask) = Masks::next(xs.elem_count(), drop_p) else {
        return candle_nn::ops::dropout(xs, drop_p);
    };
    attach("dropout", &[xs], mask.apply(&xs.detach())?, move |at| Ok([Some(mask.apply(at.dy)?), None, None]))
}

/// The twin of `candle_nn::Dropout`: [`dropout`] while training, and else nothing.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// `drop_p` is the share of elements to zero.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// Any shape to the same shape.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(xs, self.drop_p) } else { Ok(xs.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
