//! Operations that repeat a value along some dimensions.

use candle_core::DType;

use super::{Backward, Context, SlotId, Value};
use crate::Result;
use crate::ops::strided::{Combine, Operator, Rearrange, Strides, SumMiddle};
use crate::ops::{Array, Backend};

impl Backend {
    /// `x + other` or `x * other`, with `other` repeated to the shape of `x`. It overwrites `x` if it may.
    pub(crate) fn combine(&self, operator: Operator, x: Array, other: &Array) -> Result<Array> {
        let view = Strides::repeated(other.dims(), x.dims())?;
        let y = self.reuse(&x)?;
        self.run(Combine { operator, x: &x, other, view, y: &y })?;
        Ok(y)
    }
}

/// Adds to the gradient of a value of `dims` the sum of `term` over all its repeats.
fn add_repeats(b: &mut Backward, slot: Option<SlotId>, dims: &[usize], mut term: Array) -> Result<()> {
    if slot.is_none() || term.is_empty() {
        return Ok(());
    }
    let whole = term.dims().to_vec();
    let own = [&vec![1; whole.len() - dims.len()], dims].concat();
    // Neighbouring dimensions that were repeated make one sum.
    let mut outer = 1;
    let mut count = 1;
    for axis in 0..whole.len() {
        if own[axis] != 1 {
            outer *= own[axis];
            continue;
        }
        count *= whole[axis];
        if count > 1 && own.get(axis + 1) != Some(&1) {
            let inner = term.len() / (outer * count);
            let out = b.backend.empty(&[outer, inner], DType::F32)?;
            b.backend.run(SumMiddle { x: &term.reshape(&[outer, count, inner])?, out: &out })?;
            term = out;
            count = 1;
        }
    }
    b.add(slot, term)
}

impl Context<'_> {
    /// `x`, repeated to the shape `dims`.
    ///
    /// Counted from the last, each dimension of `x` must equal that of `dims`, or be 1, or be missing.
    ///
    /// ```no_run
    #[doc = in_block!(token: [1, 1, 8])]
    /// let y = cx.broadcast(token, &[4, 1, 8])?;
    /// assert_eq!(y.dims(), [4, 1, 8]);
    #[doc = end_block!()]
    /// ```
    pub fn broadcast(&mut self, x: Value, dims: &[usize]) -> Result<Value> {
        self.check_own(&x)?;
        let view = Strides::repeated(x.dims(), dims)?;
        self.layer("broadcast", None);
        let y = self.backend.empty(dims, x.dtype())?;
        self.backend.run(Rearrange { from: &x.array, view, to: &y })?;
        let slot = x.slot;
        let own = x.dims().to_vec();
        Ok(self.result(y, slot.is_some(), move |b, dy| add_repeats(b, slot, &own, dy)))
    }

    /// `x + other`, with `other` repeated to the shape of `x` as by [`Self::broadcast`], but never copied.
    ///
    /// ```no_run
    #[doc = in_block!(x: [2, 5, 8], positions: [5, 8])]
    /// let y = cx.broadcast_add(x, positions)?;
    /// assert_eq!(y.dims(), [2, 5, 8]);
    #[doc = end_block!()]
    /// ```
    pub fn broadcast_add(&mut self, x: Value, other: Value) -> Result<Value> {
        self.layer("add", None);
        let x = self.activation(x)?;
        let other = self.activation(other)?;
        let slots = [x.slot, other.slot];
        let dims = other.dims().to_vec();
        let y = self.backend.combine(Operator::Add, x.array, &other.array)?;
        Ok(self.result(y, slots.iter().any(Option::is_some), move |b, dy| {
            add_repeats(b, slots[1], &dims, dy.clone())?;
            b.add(slots[0], dy)
        }))
    }

    /// `x * other`, element by element, with `other` repeated to the shape of `x` as by [`Self::broadcast`].
    ///
    /// ```no_run
    #[doc = in_block!(x: [2, 5, 8], gains: [2, 1, 8])]
    /// let y = cx.multiply(x, gains)?;
    /// assert_eq!(y.dims(), [2, 5, 8]);
    #[doc = end_block!()]
    /// ```
    pub fn multiply(&mut self, x: Value, other: Value) -> Result<Value> {
        self.layer("multiply", None);
        let x = self.activation(x)?;
        let other = self.activation(other)?;
        let slots = [x.slot, other.slot];
        let dims = other.dims().to_vec();
        // Each factor is kept only for the other's gradient.
        let saved_x = self.records(other.slot.is_some()).then(|| x.saved());
        let saved_other = self.records(x.slot.is_some()).then(|| other.saved());
        let y = self.backend.combine(Operator::Multiply, x.array, &other.array)?;
        Ok(self.result(y, slots.iter().any(Option::is_some), move |b, dy| {
            let backend = b.backend;
            if let Some(x) = saved_x {
                add_repeats(b, slots[1], &dims, backend.combine(Operator::Multiply, x(backend)?, &dy)?)?;
            }
            let Some(other) = saved_other else { return Ok(()) };
            let dx = backend.combine(Operator::Multiply, dy, &other(backend)?)?;
            b.add(slots[0], dx)
        }))
    }
}
