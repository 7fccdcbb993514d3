//! All that training changes, which is also all that a checkpoint holds.

use std::cell::{Cell, RefCell};

use super::attempt::Attempt;
use super::guard::Guard;
use super::progress::Progress;
use crate::optim::Moments;
use crate::params::Store;
use crate::random::Key;
use crate::tape::{Observers, Session};
use crate::weights::FrozenWeights;
use crate::{Batch, Bytes, Result};

/// It is apart from the guard, which may change the plan between two tries that read this.
pub(super) struct ModelState {
    pub store: Store,
    pub moments: Moments,
    pub progress: Progress,
    /// With the progress, this is all the random state there is.
    pub seed: u64,
    /// Under LoRA.
    pub frozen_weights: Option<FrozenWeights>,
    /// What [`Trainer::tensor`](crate::Trainer::tensor) has brought to the device beyond the plan.
    pub shared: Cell<Bytes>,
}

impl ModelState {
    /// Moves the state to where the plan has it, and starts a session of the next step.
    pub(super) fn session(&self, guard: &Guard) -> Result<Session<'_>> {
        self.moments.arrange(&self.store, &guard.plan.placement)?;
        Ok(Session {
            loss_scale: self.progress.scaler.scale(guard.uses_f16()),
            key: Key::new(self.seed).named("dropout").child(self.progress.steps),
            budget: guard.budget(),
            ..Session::new(&self.store)?
        })
    }

    /// The forward and the backward of `batch`. See [`Observers`] for `after_block`.
    pub(super) fn attempt(
        &self,
        guard: &Guard,
        batch: &Batch,
        traced: bool,
        after_block: Option<&dyn Fn()>,
    ) -> Result<Attempt> {
        let stepper = guard.stepper();
        let overhead = guard.planner.overhead + guard.plan.read_ahead;
        let tracer = traced.then(|| stepper.tracer(self.store.backend(), batch, overhead));
        let observers = Observers { tracer: tracer.as_ref(), after_block, guesses: None };
        let session = Session { observers, ..self.session(guard)? };
        let attempt = Attempt::of(&session, stepper.gradients(&session, batch)?)?;
        Ok(Attempt { tracer: tracer.map(RefCell::into_inner), ..attempt })
    }
}
