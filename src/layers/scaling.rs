//! Multiplying by a constant.

use crate::error::require;
use crate::ops::scale::Scale;
use crate::ops::{Array, Backend};
use crate::{Context, Result, Value};

impl Context<'_> {
    /// `factor * x`. It keeps nothing for its backward.
    ///
    /// ```no_run
    #[doc = in_block!(x: [2, 8])]
    /// let y = cx.scale(x, 0.5)?;
    /// assert_eq!(y.dims(), [2, 8]);
    #[doc = end_block!()]
    /// ```
    pub fn scale(&mut self, x: Value, factor: f32) -> Result<Value> {
        require!(factor.is_finite(), "cannot scale by {factor}");
        self.layer("scale", None);
        let apply = move |backend: &Backend, x: Array| {
            let y = backend.reuse(&x)?;
            backend.run(Scale { factor, x: &x, y: &y }).map(|()| y)
        };
        let Value { array, slot, .. } = self.activation(x)?;
        let y = apply(self.backend, array)?;
        Ok(self.result(y, slot.is_some(), move |b, dy| b.add(slot, apply(b.backend, dy)?)))
    }
}
