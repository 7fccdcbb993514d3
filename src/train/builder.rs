//! A trainer's settings.

use std::path::PathBuf;
use std::rc::Rc;

use candle_core::Device;

use super::planner::Planner;
use super::refusal::HostUse;
use super::saving::State;
use super::{Plan, Trainer};
use crate::autograd::matching;
use crate::checkpoint::{Checkpoint, MODEL, OPTIMIZER, STATE, Weights};
use crate::engine::Schedule;
use crate::ops::Backend;
use crate::{Batch, Budget, Bytes, Half, Mode, Model, Optimizer, OptimizerKind, Result};

/// Sets up a [`Trainer`]. Made by [`Trainer::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TrainerBuilder {
    pub(super) model: Model,
    pub(super) largest: Batch,
    pub(super) optimizer: Optimizer,
    pub(super) budget: Budget,
    pub(super) mode: Mode,
    pub(super) half: Half,
    pub(super) seed: u64,
    pub(super) weights: Option<PathBuf>,
    pub(super) reserve: Bytes,
    /// Whether `checkpoint` and `both` take the least memory even when a budget is named.
    pub(crate) frugal: bool,
    /// What reading the input has taken, and what to call the parts of that and of `reserve`.
    pub(crate) host: HostUse,
    /// Weights that are already fitted to the model, in place of `weights`.
    pub(crate) fitted_weights: Option<Rc<Weights>>,
    /// A verified checkpoint to go on from, in place of `weights`.
    pub(crate) resume: Option<Checkpoint>,
    /// An earlier run's schedule, to be used for as long as it is valid and fits.
    pub(crate) schedule: Option<Schedule>,
    /// What [`Self::plan`] gave for these settings, so that building need not plan again.
    pub(crate) planned: Option<Plan>,
    /// Whether to plan for a card that is not there, in place of the device.
    #[cfg(feature = "cli")]
    pub(crate) paper_card: bool,
    pub(super) audit: bool,
    /// Where to look for `resume`.
    resume_from: Option<PathBuf>,
    device: Device,
    tf32: bool,
    freeze: Vec<String>,
    keep_f32: Vec<String>,
}

impl TrainerBuilder {
    pub(super) fn new(model: Model, largest: Batch) -> Self {
        Self {
            model,
            largest,
            optimizer: Optimizer::new(OptimizerKind::Sgd),
            budget: Budget::Free,
            mode: Mode::Auto,
            half: Half::Auto,
            seed: 0,
            weights: None,
            reserve: Bytes::default(),
            frugal: false,
            host: HostUse::default(),
            fitted_weights: None,
            resume: None,
            schedule: None,
            planned: None,
            #[cfg(feature = "cli")]
            paper_card: false,
            audit: true,
            resume_from: None,
            device: Device::Cpu,
            tf32: false,
            freeze: Vec::new(),
            keep_f32: Vec::new(),
        }
    }

    /// The ceiling on memory; by default, what is free. On CPU, any other needs the [`Allocator`](crate::Allocator).
    pub fn budget(self, budget: impl Into<Budget>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// Which savings the planner may use.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// The type of the 16-bit regions.
    pub fn half(self, half: Half) -> Self {
        Self { half, ..self }
    }

    /// By default, plain SGD.
    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer, ..self }
    }

    /// By default, the CPU.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Lets f32 products on a GPU round their operands to TF32.
    pub fn tf32(self, allowed: bool) -> Self {
        Self { tf32: allowed, ..self }
    }

    /// Decides the initial weights and every dropout mask.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Starts from a safetensors or PyTorch file, or a folder that holds one, instead of random weights.
    pub fn weights(self, path: impl Into<PathBuf>) -> Self {
        Self { weights: Some(path.into()), ..self }
    }

    /// Goes on from a folder that [`Trainer::save_checkpoint`] gave, or from the newest whole one in a run's folder.
    pub fn resume(self, path: impl Into<PathBuf>) -> Self {
        Self { resume_from: Some(path.into()), ..self }
    }

    /// Whether to check each [`Foreign`](crate::layers::Foreign) module's gradients against finite
    /// differences before training. On by default.
    pub fn audit(self, audit: bool) -> Self {
        Self { audit, ..self }
    }

    /// Trains no parameter whose name starts with `prefix`. It then has no gradient or optimizer state.
    pub fn freeze(mut self, prefix: impl Into<String>) -> Self {
        self.freeze.push(prefix.into());
        self
    }

    /// Puts no block whose name starts with `prefix` in 16 bits.
    pub fn keep_f32(mut self, prefix: impl Into<String>) -> Self {
        self.keep_f32.push(prefix.into());
        self
    }

    /// Leaves room in a CPU budget for what the rest of the program holds while it trains, such as its data.
    ///
    /// What it already holds when the trainer is built is counted without this.
    pub fn reserve(self, bytes: Bytes) -> Self {
        Self { reserve: bytes, ..self }
    }

    /// The plan, whether or not it fits. Allocates no model.
    pub fn plan(self) -> Result<Plan> {
        self.planner()?.plan()
    }

    /// The step that `plan` would take on the largest batch.
    #[cfg(feature = "cli")]
    pub(crate) fn foresee(self, plan: &Plan) -> Result<crate::trace::Trace> {
        let planner = self.planner()?;
        planner.foresee(&plan.schedule, &planner.settings.largest)
    }

    /// What each budget would get in this mode.
    #[cfg(feature = "cli")]
    pub(crate) fn sweep(self) -> Result<Vec<super::Tradeoff>> {
        self.budget(Budget::Minimum).planner()?.sweep()
    }

    fn planner(self) -> Result<Planner> {
        let backend = self.backend()?;
        Planner::new(self.resolved()?, backend)
    }

    /// Plans, allocates the model, and proves the plan with a step that leaves no trace.
    ///
    /// A budget that cannot be met is [`Error::Budget`](crate::Error::Budget), before the model is allocated.
    pub fn build(self) -> Result<Trainer> {
        let backend = self.backend()?;
        self.build_on(backend)
    }

    pub(super) fn build_on(self, backend: Backend) -> Result<Trainer> {
        Trainer::new(Planner::new(self.resolved()?, backend)?)
    }

    /// The weights to start from, unless the run resumes or starts at random.
    pub(super) fn take_weights(&mut self) -> Result<Option<Rc<Weights>>> {
        match (self.fitted_weights.take(), &self.weights) {
            _ if self.resume.is_some() => Ok(None),
            (None, Some(path)) => Ok(Some(Rc::new(Weights::open(path, &self.model.parameters, None)?))),
            (fitted, _) => Ok(fitted),
        }
    }

    fn backend(&self) -> Result<Backend> {
        let backend = Backend::tuned(&self.device)?;
        #[cfg(feature = "cli")]
        let backend = if self.paper_card { Backend::paper_card() } else { backend };
        backend.kernels().allow_tf32(self.tf32);
        Ok(backend)
    }

    /// Checks the settings, and applies those that change the model.
    fn resolved(mut self) -> Result<Self> {
        self.optimizer.check()?;
        self.largest.check_within(&self.largest, &self.model.inputs)?;
        self.largest = self.largest.outline()?;
        if let Some(path) = &self.resume_from {
            let checkpoint = Checkpoint::find(path, &[STATE, MODEL, OPTIMIZER], drop)?;
            (self.schedule, self.resume) = (State::read(&checkpoint)?.schedule(), Some(checkpoint));
        }
        for prefix in &self.freeze {
            Rc::make_mut(&mut self.model.parameters).freeze(prefix)?;
        }
        for prefix in &self.keep_f32 {
            let names: Vec<&str> = self.model.links.iter().map(|link| &*link.block.name).collect();
            for index in matching(&names, prefix, "keep_f32", "block")? {
                self.model.links[index].block.f32_only = true;
            }
        }
        Ok(self)
    }
}
