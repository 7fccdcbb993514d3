//! The layer's forward, by whichever way suits its adapter.

use super::Linear;
use super::adapter::{FoldedAdapter, FusedAdapter};
use crate::{Context, Result, Value};

impl Linear {
    /// Applies the layer to the last dimension of `x`.
    pub fn forward(&self, cx: &mut Context, x: Value) -> Result<Value> {
        let row = cx.layer("linear", Some(self.weight));
        let x = self.input(cx, x)?;
        if let Some(adapter) = FusedAdapter::of(*self, cx) {
            return self.product(cx, &x, None).and_then(|y| adapter.add_to(cx, x, y));
        }
        if let Some(adapter) = FoldedAdapter::of(*self, cx) {
            return adapter.forward(cx, x, row);
        }
        let y = self.product(cx, &x, None)?;
        match self.low_rank(cx, x)? {
            Some((up, hidden)) => up.product(cx, &hidden, Some(y)),
            None => Ok(y),
        }
    }

    /// `residual` plus [`Self::forward`] of `x`, as the last step of a block or of its [tiles](Context::in_tiles).
    ///
    /// The result must be returned as it is. A recomputation that only serves the backward then leaves the product out.
    pub fn finish(&self, cx: &mut Context, x: Value, residual: Value) -> Result<Value> {
        cx.session.sizing.note_finish();
        cx.unread_product = cx.outputs_are_unread.then_some(self.weight);
        let change = self.forward(cx, x);
        if cx.unread_product.take().is_none() {
            return cx.add(change?, residual);
        }
        let Value { array, slot, .. } = change?;
        let slots = [slot, cx.activation(residual)?.slot];
        Ok(cx.result(array, slots.iter().any(Option::is_some), move |b, dy| {
            b.add(slots[0], dy.clone())?;
            b.add(slots[1], dy)
        }))
    }
}
