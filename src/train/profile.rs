//! A step under the tracer, beside its prediction.

use super::guard::Guard;
use super::{Step, Trainer};
use crate::trace::Trace;
use crate::{Batch, Error, Result};

impl Trainer {
    /// As [`Self::step`], and also measures where the step's memory and time go.
    ///
    /// On CPU this needs the [`Allocator`](crate::Allocator), and counts what other threads allocate
    /// meanwhile. On a GPU it waits for each layer to finish, so the step is slower.
    pub fn profile(&mut self, batch: &Batch) -> Result<(Step, Trace)> {
        if !self.guard.planner.backend.can_measure() {
            return Err(Error::Input(
                "a profile on CPU needs ckpt_train::Allocator as the program's #[global_allocator]".into(),
            ));
        }
        self.check_nothing_waits("a profile")?;
        let batch = &self.own_rows(batch, true)?;
        // A bad batch is for the step to report. Predicting first also measures stock modules at these shapes.
        let predict = |guard: &Guard| guard.planner.foresee(&guard.plan, batch).map(|trace| trace.levels());
        let levels = predict(&self.guard);
        let replans = self.replans();
        let (step, tracer) = self.traced_step(batch, true)?;
        let mut trace = tracer.ok_or_else(|| Error::Model("the step left no trace".into()))?.finish();
        let levels = if self.replans() == replans { levels } else { predict(&self.guard) };
        trace.predict(levels.unwrap_or_default());
        Ok((step, trace))
    }
}
