//! The layer's forward, by whichever way suits its adapter.

use super::Linear;
use super::adapter::{FoldedAdapter, FusedAdapter};
use crate::{Context, Result, Value};

impl Linear {
    /// Applies the layer to the last dimension of `x`.
    pub fn forward(&self, cx: &mut Context, x: Value) -> Result<Value> {
        let row = cx.layer("linear", Some(self.weight));
        let x = self.input(cx, x)?;
        let fused = FusedAdapter::of(*self, cx);
        if let (None, Some(adapter)) = (fused, FoldedAdapter::of(*self, cx)) {
            return adapter.forward(cx, x, row);
        }
        let mut y = self.declare(cx, &x, None)?;
        // An adapter's change goes in first. Added to a result that is already in 16 bits, a small one would vanish.
        if let Some(adapter) = fused {
            y = adapter.write_to(cx, x.clone(), y)?;
        } else if let Some((up, hidden)) = self.low_rank(cx, x.clone())? {
            up.compute(cx, &hidden, &y, false)?;
            y = up.declare(cx, &hidden, Some(y))?;
        }
        cx.session.enter(row);
        self.compute(cx, &x, &y, cx.session.store.parameters[self.weight].adapter.is_some()).map(|()| y)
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
