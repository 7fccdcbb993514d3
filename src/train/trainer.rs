//! Steps, evaluation and the warm-up, each under the budget's guard.

use std::cell::RefCell;
use std::path::Path;

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::planner::Planner;
use super::scaler::Scaler;
use super::{Plan, TrainerBuilder};
use crate::autograd::{Gradients, Role, Session, Staged, Store};
use crate::checkpoint;
use crate::engine::{Precision, Run};
use crate::memory::{Reading, allocator};
use crate::ops::{Rule, total};
use crate::optim::Moments;
use crate::random::Key;
use crate::trace::Tracer;
use crate::{Batch, Budget, Bytes, Error, Model, Result};

/// Steps in a row that may be NaN or infinite, beyond what loss scaling explains.
const PATIENCE: u32 = 10;
/// Times that one step may be planned again. The margin doubles each time.
const REPLANS: u32 = 10;

/// A loss and an accuracy, over some number of targets. Adding two pools their targets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Metrics {
    loss_sum: f64,
    correct: f64,
    count: usize,
}

impl Metrics {
    /// The mean loss; zero if there were no targets.
    pub fn loss(&self) -> f64 {
        self.loss_sum / self.count.max(1) as f64
    }

    /// The share of targets that had the highest logit.
    pub fn accuracy(&self) -> f64 {
        self.correct / self.count.max(1) as f64
    }
}

impl std::ops::AddAssign for Metrics {
    fn add_assign(&mut self, other: Self) {
        self.loss_sum += other.loss_sum;
        self.correct += other.correct;
        self.count += other.count;
    }
}

/// What a training step did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The batch's mean loss, before the update.
    pub loss: f64,
    /// The norm of all gradients, before clipping.
    pub gradient_norm: f64,
    /// Whether the loss or a gradient was NaN or infinite, so that nothing was changed.
    pub skipped: bool,
}

/// How far a run has come. With the seed, this is all its state that is not a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Skipped ones included. Dropout masks follow from this.
    pub steps: u64,
    /// The learning rate's position, and Adam's.
    pub updates: u64,
    pub scaler: Scaler,
}

/// A forward and backward that has changed nothing yet.
struct Attempt {
    metrics: Metrics,
    norm: f64,
    bad_ids: bool,
    gradients: Gradients,
    staged: Vec<(usize, Staged)>,
    tracer: Option<Tracer>,
}

impl Attempt {
    fn is_finite(&self) -> bool {
        self.norm.is_finite() && self.metrics.loss().is_finite()
    }
}

/// A model's weights and optimizer state, and a plan that has been proved to train them within a budget.
///
/// A trainer stays on the thread that built it. On CPU the budget is the whole process's, so keep one at a time.
pub struct Trainer {
    pub(super) planner: Planner,
    pub(super) plan: Plan,
    pub(crate) store: Store,
    pub(crate) moments: Moments,
    pub(crate) progress: Progress,
    pub(crate) replans: u32,
    /// Of loading the model, until the first step.
    loading: Option<Reading>,
    /// What the user should hear of how the weights were loaded.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub(crate) notices: Vec<String>,
}

impl Trainer {
    /// Starts setting up a trainer. `largest` gives the types and the largest shapes of all batches to
    /// come; its values are not used, so a broadcast scalar will do.
    pub fn builder(model: Model, largest: Batch) -> TrainerBuilder {
        TrainerBuilder::new(model, largest)
    }

    pub(super) fn new(mut planner: Planner) -> Result<Self> {
        let planned = planner.settings.planned.take().filter(|plan| plan.peak.overhead == planner.overhead);
        let (mut plan, mut replans) = (planned.map_or_else(|| planner.plan(), Ok)?.require_fit()?, 0);
        // A card that is already too full would refuse the weights, before any step could plan again.
        if !planner.gauge().is_host()
            && let free = planner.gauge().free()?
            && free < plan.predicted_peak()
        {
            (planner.budget, replans) = (Budget::Limit(free), 1);
            let context =
                |error| Error::Budget(format!("only {free} of the device's memory is free, so {error}"));
            plan = planner.plan()?.require_fit().map_err(context)?;
        }
        if planner.settings.audit {
            planner.audit(&plan)?;
        }
        let weights = planner.settings.take_weights()?;
        let (settings, backend) = (&planner.settings, &planner.backend);
        planner.gauge().settle(plan.predicted_peak(), plan.budget())?;
        planner.gauge().read();
        let store = Store::new(settings.model.parameters.clone(), backend)?;
        let (key, resume) = (Key::new(settings.seed).named("weights"), settings.resume.clone());
        match &weights {
            Some(weights) => weights.load(&store, key)?,
            None if resume.is_some() => {}
            None => {
                store.parameters.iter().try_for_each(|(parameter, _)| store.initialise(parameter, key))?
            }
        }
        let notices = weights.map(|weights| weights.notices.clone()).unwrap_or_default();
        let (moments, progress) = (Moments::new(&settings.optimizer, backend, &store)?, Progress::default());
        let loading = Some(planner.gauge().read());
        let mut trainer = Self { planner, plan, store, moments, progress, replans, loading, notices };
        trainer.warm_up()?;
        // Only now: the warm-up's update adds zero, which would turn a saved -0 into 0.
        resume.map_or(Ok(()), |checkpoint| trainer.restore(&checkpoint))?;
        Ok(trainer)
    }

    /// The plan in use. It changes only if the process turns out to hold more than was planned for.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The most that has been held so far, in the budget's terms, as the system measures it.
    pub fn peak(&self) -> Bytes {
        self.planner.gauge().peak()
    }

    /// A weight or buffer, by name. It shares the trainer's memory, so later steps change it.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let parameter = self
            .store
            .parameters
            .find(name)
            .ok_or_else(|| Error::Input(format!("the model has no tensor `{name}`")))?;
        match self.store.parameters[parameter].role {
            Role::Counter => Ok(Tensor::new(self.store.counter(parameter).get(), &Device::Cpu)?),
            _ => self.store.array(parameter).tensor(),
        }
    }

    /// Writes the weights and buffers as a safetensors file, which appears whole or not at all.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        checkpoint::save_weights(&self.store, path.as_ref())
    }

    /// Trains on one batch. If the loss or a gradient is NaN or infinite, the step is skipped; if that
    /// goes on, it is [`Error::Diverged`].
    pub fn step(&mut self, batch: &Batch) -> Result<Step> {
        self.traced_step(batch, false).map(|done| done.0)
    }

    /// With the tracer if `traced`, which is left in the step's last slice.
    pub(super) fn traced_step(&mut self, batch: &Batch, traced: bool) -> Result<(Step, Option<Tracer>)> {
        let mut attempt = self.guarded(Plan::budget, |trainer| trainer.attempt(batch, traced))?;
        if let Some((tracer, loading)) = attempt.tracer.as_mut().zip(self.loading.take()) {
            tracer.include_loading(loading);
        }
        check_ids(attempt.bad_ids)?;
        let (f16, loss) = (self.uses_f16(), attempt.metrics.loss());
        let step = Step { loss, gradient_norm: attempt.norm, skipped: !attempt.is_finite() };
        self.progress.steps += 1;
        if step.skipped {
            self.progress.scaler.failed(f16, loss.is_finite());
            return self.check_divergence(PATIENCE).map(|()| (step, attempt.tracer));
        }
        let rule = self.planner.settings.optimizer.rule(
            self.progress.updates,
            self.progress.scaler.scale(f16),
            attempt.norm,
        );
        // An update must not stop half way, and it allocates next to nothing.
        self.planner.backend.guard(None);
        self.moments.update(rule, &self.planner.backend, &self.store, &attempt.gradients)?;
        // Blocks are recorded in the schedule's order, but a shared statistic changes in the chain's.
        attempt.staged.sort_by_key(|entry| entry.0);
        self.store.commit(attempt.staged.iter().map(|entry| &entry.1))?;
        self.progress.updates += 1;
        self.progress.scaler.succeeded(f16);
        Ok((step, attempt.tracer))
    }

    /// A batch's loss and accuracy with no dropout, running statistics in batch norm, and nothing recorded.
    pub fn evaluate(&mut self, batch: &Batch) -> Result<Metrics> {
        let totals = self.guarded(Plan::budget, |trainer| {
            let session = trainer.session(0.0)?;
            trainer.planner.run(&trainer.plan.schedule, &session, batch, Run::evaluate)?;
            session.totals.read::<f64>()
        })?;
        check_ids(totals[total::BAD_IDS] != 0.0).map(|()| metrics(&totals, batch))
    }

    /// Fails if the last `steps` steps were all NaN or infinite for a reason other than the loss scale.
    pub(crate) fn check_divergence(&self, steps: u32) -> Result<()> {
        let Progress { scaler: Scaler { strikes, .. }, steps: taken, .. } = self.progress;
        if strikes < steps.max(1) {
            return Ok(());
        }
        let range = if self.uses_f16() {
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

    fn uses_f16(&self) -> bool {
        self.plan.schedule.precisions.contains(&Precision::F16)
    }

    fn session(&self, loss_gradient: f32) -> Result<Session<'_>> {
        let key = Key::new(self.planner.settings.seed).named("dropout").child(self.progress.steps);
        Session::new(&self.planner.backend, &self.store, loss_gradient, key)
    }

    fn attempt(&self, batch: &Batch, traced: bool) -> Result<Attempt> {
        let scale = self.progress.scaler.scale(self.uses_f16());
        let tracer = traced.then(|| self.planner.tracer(&self.planner.backend, batch));
        let session =
            Session { tracer: tracer.as_ref(), ..self.session(scale / batch.count().max(1) as f32)? };
        let gradients = self.planner.gradients(&self.plan.schedule, &session, batch, scale)?;
        // The step's one read from the device.
        let totals = session.totals.read::<f64>()?;
        Ok(Attempt {
            metrics: metrics(&totals, batch),
            norm: totals[total::SQUARES].sqrt(),
            bad_ids: totals[total::BAD_IDS] != 0.0,
            gradients,
            staged: session.staged.take(),
            tracer: tracer.map(RefCell::into_inner),
        })
    }

    /// One whole step on the largest batch, held to the prediction rather than the budget. There is no
    /// room for a snapshot to restore, so its update is one that changes nothing.
    fn warm_up(&mut self) -> Result<()> {
        self.guarded(Plan::predicted_peak, |trainer| {
            let attempt = trainer.attempt(&trainer.planner.settings.largest, false)?;
            let gradients = if attempt.is_finite() { &attempt.gradients } else { &Gradients::default() };
            trainer.moments.update(Rule::NO_CHANGE, &trainer.planner.backend, &trainer.store, gradients)
        })
    }

    /// Runs `work`, which changes nothing if it fails, and plans again whenever it is about to pass `ceiling`.
    fn guarded<T>(&mut self, ceiling: fn(&Plan) -> Bytes, work: impl Fn(&Self) -> Result<T>) -> Result<T> {
        let measurable = !self.planner.gauge().is_host() || allocator::is_installed();
        let (mut replans, mut device_refused) = (0, false);
        loop {
            let limit = ceiling(&self.plan);
            self.planner.backend.guard(measurable.then_some(limit));
            let result = work(self);
            let (outside, refused) = self.planner.backend.take_evidence();
            let cause = match result {
                Err(Error::OutOfMemory(cause)) if replans < REPLANS => cause,
                other => return other,
            };
            let context = if let Some(wanted) = refused {
                let excess = (outside - self.planner.overhead).max(wanted - limit);
                self.planner.overhead = self.planner.overhead + excess + Bytes::mib(1 << replans);
                format!("the process holds {excess} more than was planned for")
            } else if let free = self.planner.gauge().free()?
                && free < self.plan.budget()
            {
                // The device itself refused: something else has taken part of it.
                if std::mem::replace(&mut device_refused, true) {
                    return Err(Error::OutOfMemory(cause));
                }
                self.planner.budget = Budget::Limit(free);
                format!("{cause}; {free} of the device is left")
            } else {
                // The device has room, so its capped pool refused, for the gaps between arrays.
                self.planner.overhead = self.planner.overhead + Bytes::mib(32 << replans);
                "the device's memory pool is too fragmented for the plan".into()
            };
            self.plan = self
                .planner
                .plan()?
                .require_fit()
                .map_err(|error| Error::Budget(format!("{context}, so {error}")))?;
            self.planner.gauge().settle(self.plan.predicted_peak(), self.plan.budget())?;
            (replans, self.replans) = (replans + 1, self.replans + 1);
        }
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer")
            .field("plan", &self.plan)
            .field("progress", &self.progress)
            .finish_non_exhaustive()
    }
}

pub(super) fn metrics(totals: &[f64], batch: &Batch) -> Metrics {
    Metrics { loss_sum: totals[total::LOSS], correct: totals[total::CORRECT], count: batch.count() }
}

pub(super) fn check_ids(bad: bool) -> Result<()> {
    if bad {
        return Err(Error::Input(
            "the batch has an id or a target beyond the model's vocabulary or classes".into(),
        ));
    }
    Ok(())
}
