//! The mean of a value's elements, as a loss or as a figure to report.

use candle_core::DType;

use crate::error::require;
use crate::ops::column_sum::ColumnSum;
use crate::tape::{Phase, Use};
use crate::{Context, Result, Value};

impl Context<'_> {
    /// Adds the mean of the elements of `terms` to the step's loss, whatever the batch's count is.
    ///
    /// ```
    #[doc = in_block!(errors: [2, 8])]
    /// cx.add_mean_loss(errors)?;
    #[doc = end_block!()]
    /// ```
    ///
    /// It takes a scalar too, such as the result of one of `candle_nn::loss`, but then the batch is never cut.
    pub fn add_mean_loss(&mut self, terms: Value) -> Result<()> {
        require!(!terms.array.is_empty(), "cannot take the mean of shape {:?}", terms.dims());
        let count = terms.array.len();
        let terms = self.cast(terms, DType::F32)?;
        self.session.note_use(|| Use::Mean(count));
        let terms = self.scaled(terms, (self.session.position.get().count / count as f64) as f32)?;
        self.add_loss(terms)
    }

    /// Reports the mean of the elements of `value`, for [`Trainer::named_metrics`](crate::Trainer::named_metrics).
    /// It has no effect on training, and counts once however often the block runs.
    ///
    /// ```
    #[doc = in_block!(errors: [2, 8])]
    /// cx.metric("error", &errors)?;
    #[doc = end_block!()]
    /// ```
    ///
    /// On a GPU it waits for the work so far.
    pub fn metric(&mut self, name: &str, value: &Value) -> Result<()> {
        self.check_own(value)?;
        require!(value.dtype().is_float(), "the metric `{name}` must be floating-point, not {value:?}");
        let count = value.array.len();
        self.session.note_use(|| Use::Mean(count));
        if self.phase == Phase::Ahead {
            return Ok(());
        }
        let sum = self.backend.zeros(&[1], DType::F64)?;
        let column = self.backend.cast(value.array.reshape(&[count, 1])?, DType::F32)?;
        self.backend.run(ColumnSum { x: &column, out: &sum })?;
        if !self.backend.is_sizing() {
            self.session.named.borrow_mut().add(name, sum.read::<f64>()?[0], count);
        }
        Ok(())
    }
}
