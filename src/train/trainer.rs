//! Steps, evaluation and the warm-up, each under the budget's guard.

use std::cell::Cell;

use candle_core::{Device, Tensor};

use super::attempt::{Attempt, ModelState, stepper, uses_f16};
use super::guard::{Ceiling, Guard};
use super::pending::Pending;
use super::progress::Progress;
use super::{Metrics, Step};
use crate::check::Served;
use crate::engine::Sharded;
use crate::memory::Reading;
use crate::ops::Backend;
use crate::ops::transfer::Place;
use crate::optim::Moments;
use crate::params::{Form, Gradients, Parameter, Role, Store};
use crate::plan::{Plan, Settings};
use crate::trace::Tracer;
use crate::weights::FrozenWeights;
use crate::{Batch, Bytes, Error, LoadReport, NamedMetrics, Notices, Processes, Result};

/// Steps in a row that may be NaN or infinite, beyond what loss scaling explains.
const PATIENCE: u32 = 10;

/// A model's weights and optimizer state, and a plan that has been proved to train them within a budget.
///
/// A trainer stays on the thread that built it. A budget is the whole process's: while a trainer with
/// one is alive, another on its device is built only if both fit in it.
pub struct Trainer {
    pub(super) guard: Guard,
    pub(crate) store: Store,
    pub(crate) moments: Moments,
    pub(crate) progress: Progress,
    /// With the progress, this is all the random state there is.
    pub(super) seed: u64,
    /// Memory used while loading; reported with the first traced step.
    pub(super) loading: Option<Reading>,
    pub(super) notices: Notices,
    /// Whether a notice has said that an evaluation was not finite.
    pub(super) has_warned: bool,
    /// Under LoRA.
    pub(super) frozen_weights: Option<FrozenWeights>,
    /// What [`Self::tensor`] has brought to the device beyond the plan.
    pub(super) shared: Cell<Bytes>,
    pub(super) failed_update: Option<String>,
    pub(super) pending: Option<Pending>,
    /// In place of the optimizer's schedule.
    pub(super) fixed_rate: Option<f64>,
    pub(super) named: NamedMetrics,
    pub(super) load_report: LoadReport,
}

impl Trainer {
    /// The plan in use. It changes only if the process turns out to hold more than was planned for.
    pub fn plan(&self) -> &Plan {
        &self.guard.plan
    }

    /// The most that has been held so far, in the budget's terms, as the system measures it.
    pub fn peak(&self) -> Bytes {
        self.guard.planner.gauge().peak()
    }

    /// All that the trainer has guessed or passed over so far, oldest first. Each is also written on
    /// standard error when it comes up, unless it was built to be quiet.
    pub fn notices(&self) -> &[String] {
        self.notices.all()
    }

    /// How often the plan has had to be made again.
    pub fn replans(&self) -> u32 {
        self.guard.replans
    }

    /// Who has served a GPU's calls since this was last asked. `None` on the CPU.
    pub fn take_served(&self) -> Option<Served> {
        self.backend().kernels().take_served()
    }

    /// A weight or buffer, by name, in f32. It shares the trainer's memory, so later steps change it.
    ///
    /// A step takes Candle's lock on it, and so waits for any `storage_and_layout` guard to be dropped.
    ///
    /// A weight that is offloaded, or held in fewer bits, stays on the device in f32 from then on. If the budget
    /// has no room for that beside a step, the result is a copy on the host, and a note on standard error says so.
    /// If it has none for the copy either, that is [`Error::OutOfMemory`].
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let parameter = self.parameter(name)?;
        if self.store.parameters[parameter].role == Role::Counter {
            return Ok(Tensor::new(self.store.counter(parameter).get(), &Device::Cpu)?);
        }
        let placed = self.store.weight(parameter);
        let shared = self.shared.get() + Bytes::new(Form::F32.bytes(placed.dims()));
        if placed.plain().is_none() && self.plan().predicted_peak() + shared <= self.plan().budget() {
            placed.move_to(Place::Device, Form::F32)?;
            self.shared.set(shared);
        }
        placed.plain().map_or_else(
            || {
                self.require_room(Form::F32.bytes(placed.dims()), &format!("a copy of `{name}`"))?;
                self.notices
                    .tell(&format!("`{name}` is given as a copy, since the budget has no room to share it"));
                Ok(Tensor::from_vec(placed.all_values()?, placed.dims(), &Device::Cpu)?)
            },
            |array| array.tensor(),
        )
    }

    pub(super) fn parameter(&self, name: &str) -> Result<Parameter> {
        self.store
            .parameters
            .find(name)
            .ok_or_else(|| Error::Input(format!("the model has no tensor `{name}`")))
    }

    /// Fails unless the budget has room for `what`, which takes these `bytes` on the host.
    pub(super) fn require_room(&self, bytes: u64, what: &str) -> Result<()> {
        let gauge = self.guard.planner.gauge();
        gauge.refresh();
        match self.guard.unplanned_limit().filter(|_| gauge.is_host()) {
            Some(budget) if gauge.held() + Bytes::new(bytes) > budget => Err(Error::OutOfMemory(format!(
                "{what} takes {}, but only {} of the budget is left; leave room with TrainerBuilder::reserve",
                Bytes::new(bytes),
                budget - gauge.held()
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn check_nothing_waits(&self, what: &str) -> Result<()> {
        if self.pending.is_none() {
            return Ok(());
        }
        Err(Error::Input(format!(
            "{what} would leave out the gradients that wait; call Trainer::update or discard_gradients first"
        )))
    }

    /// What the blocks gave to [`Context::metric`](crate::Context::metric) in the last step, backward or
    /// evaluation. After an update, it covers all its batches.
    pub fn named_metrics(&self) -> &NamedMetrics {
        &self.named
    }

    /// Fails if an update stopped half way, which only a failing disk or device makes it do.
    pub(super) fn check_whole(&self) -> Result<()> {
        self.failed_update.as_ref().map_or(Ok(()), |cause| {
            Err(Error::Input(format!(
                "an update stopped half way ({cause}); resume from the last checkpoint"
            )))
        })
    }

    /// Trains on one batch. If the loss or a gradient is NaN or infinite, the step is skipped; if that
    /// goes on, it is [`Error::Diverged`].
    ///
    /// After [`Self::backward`], the batch is the last of those that the update is made from.
    pub fn step(&mut self, batch: &Batch) -> Result<Step> {
        if self.pending.is_some() {
            return self.backward(batch).and_then(|_| self.update());
        }
        let batch = self.own_rows(batch, true)?;
        self.traced_step(&batch, false).map(|(step, _)| step)
    }

    pub(crate) fn processes(&self) -> &Processes {
        &self.guard.planner.settings.processes
    }

    /// What this process runs of `batch`, to `train` on or else to evaluate.
    pub(super) fn own_rows(&mut self, batch: &Batch, train: bool) -> Result<Batch> {
        let Settings { model, largest, processes, whole_batch: Some(whole), .. } =
            &self.guard.planner.settings
        else {
            return Ok(batch.clone());
        };
        let Sharded { batch, is_first_idle } = processes.together(|| {
            if !batch.is_sharded() {
                batch.check_within(whole, &model.inputs)?;
            }
            let dealt = batch.deal(model.sharding_dimension()?, processes, largest)?;
            dealt.batch.check_within(largest, &model.inputs).map(|()| dealt)
        })?;
        if train && is_first_idle {
            return Err(Error::Input(
                "process 0 has no rows to train on; deal them with Processes::rows".into(),
            ));
        }
        Ok(batch)
    }

    /// With the tracer if `traced`, which is left in the step's last slice.
    pub(super) fn traced_step(&mut self, batch: &Batch, traced: bool) -> Result<(Step, Option<Tracer>)> {
        self.check_whole()?;
        let state = ModelState::new(&self.store, &self.moments, self.progress, self.seed);
        let mut attempt = self.guard.run(Ceiling::Budget, |guard| state.attempt(guard, batch, traced))?;
        if let Some((tracer, loading)) = attempt.tracer.as_mut().zip(self.loading.take()) {
            tracer.include_loading(loading);
        }
        let loss = self.metrics(&attempt)?.loss();
        self.named = std::mem::take(&mut attempt.named);
        let step = self.finish(&mut attempt, loss, self.progress.scaler.scale(uses_f16(self.plan())))?;
        Ok((step, attempt.tracer))
    }

    /// Ends a step, with an update unless it is to be skipped. The gradients are `excess` times too large.
    pub(super) fn finish(&mut self, attempt: &mut Attempt, loss: f64, excess: f32) -> Result<Step> {
        let step = Step { loss, gradient_norm: attempt.norm(), skipped: !attempt.is_finite() };
        self.progress.steps += 1;
        if step.skipped {
            self.progress.scaler.failed(uses_f16(&self.guard.plan), loss.is_finite());
            self.check_divergence(PATIENCE)?;
        } else {
            let applied = self.processes().clone().together(|| self.apply(attempt, excess));
            applied.inspect_err(|cause| self.failed_update = Some(cause.to_string()))?;
        }
        Ok(step)
    }

    fn apply(&mut self, attempt: &mut Attempt, excess: f32) -> Result<()> {
        let f16 = uses_f16(self.plan());
        let settings = &self.guard.planner.settings;
        let rules = settings.groups.rules(settings.optimizer, self.fixed_rate, |optimizer| {
            optimizer.rule(self.progress.updates, excess, attempt.norm())
        });
        // An update must not stop half way, and the warm-up has shown that it fits.
        self.backend().guard(None);
        self.moments.update_each(&rules, self.progress.updates, &self.store, &attempt.gradients)?;
        attempt.commit(&self.store)?;
        self.progress.updates += 1;
        self.progress.scaler.succeeded(f16);
        Ok(())
    }

    /// A batch's loss and accuracy with no dropout, running statistics in batch norm, and nothing recorded.
    pub fn evaluate(&mut self, batch: &Batch) -> Result<Metrics> {
        self.check_whole()?;
        let batch = &self.own_rows(batch, false)?;
        let state = ModelState::new(&self.store, &self.moments, self.progress, self.seed);
        let attempt = self.guard.run(Ceiling::Budget, |guard| {
            let session = state.session(guard, 0.0)?;
            stepper(guard).evaluate(&session, batch)?;
            Attempt::of(&session, Gradients::default())
        })?;
        let metrics = self.metrics(&attempt)?;
        self.named = attempt.named;
        if !metrics.loss().is_finite() && !std::mem::replace(&mut self.has_warned, true) {
            self.notices.extend([format!(
                "an evaluation after step {} has a loss of {}, so its accuracy means nothing",
                self.progress.steps,
                metrics.loss()
            )]);
        }
        Ok(metrics)
    }

    pub(super) fn metrics(&mut self, attempt: &Attempt) -> Result<Metrics> {
        let metrics = Metrics::from_totals(&attempt.totals, attempt.count)?;
        self.notices.extend(self.guard.planner.backend.kernels().take_notices());
        Ok(metrics)
    }

    /// Fails if the last `steps` steps were all NaN or infinite for a reason other than the loss scale.
    pub fn check_divergence(&self, steps: u32) -> Result<()> {
        let strikes = self.progress.scaler.strikes;
        if strikes < steps.max(1) {
            return Ok(());
        }
        let taken = self.progress.steps;
        let range = if uses_f16(self.plan()) {
            ", or activations beyond f16's range (use bf16, or keep blocks in f32)"
        } else {
            ""
        };
        Err(Error::Diverged(format!(
            "the loss or its gradients have been NaN or infinite for {strikes} steps in a row, up to step {taken}; \
             those steps changed nothing\nlikely causes: too high a learning rate (lower it, or clip the gradients), \
             or a NaN in the data or the initial weights{range}"
        )))
    }

    fn backend(&self) -> &Backend {
        &self.guard.planner.backend
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer")
            .field("plan", self.plan())
            .field("progress", &self.progress)
            .finish_non_exhaustive()
    }
}
