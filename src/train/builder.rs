//! Gathers a trainer's settings.

use std::path::PathBuf;
use std::rc::Rc;

use candle_core::Device;
use candle_nn::VarMap;

use super::launch::Launch;
use super::planner::Planner;
use super::settings::Settings;
use super::start::Origin;
use super::warm_up::Listener;
use super::{Plan, Trainer};
use crate::autograd::{Checks, matching};
use crate::ops::Backend;
use crate::ops::transfer::check_folder;
use crate::optim::Groups;
use crate::{
    Batch, Budget, Bytes, Half, Lora, Mode, Model, Optimizer, ParameterGroup, Processes, Quantize, Result,
};

/// Sets up a [`Trainer`]. Made by [`Trainer::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TrainerBuilder {
    pub(crate) settings: Settings,
    pub(crate) launch: Launch,
    /// Whether to plan for a GPU that is not there, in place of the device.
    #[cfg(feature = "cli")]
    pub(crate) absent_gpu: bool,
    device: Device,
    tf32: bool,
    keep_f32: Vec<String>,
    skip_audit: Vec<String>,
    groups: Vec<ParameterGroup>,
    quantize: Option<Quantize>,
    /// Whether the run may be one that was saved, whose groups stand even if they pick nothing.
    pub(crate) resumes: bool,
}

impl Trainer {
    /// Starts setting up a trainer. `largest` gives the types and the largest shapes of all batches to
    /// come; its values are not used, so a broadcast scalar will do.
    pub fn builder(model: Model, largest: Batch) -> TrainerBuilder {
        TrainerBuilder {
            settings: Settings::new(model, largest),
            launch: Launch::default(),
            #[cfg(feature = "cli")]
            absent_gpu: false,
            device: Device::Cpu,
            tf32: false,
            keep_f32: Vec::new(),
            skip_audit: Vec::new(),
            groups: Vec::new(),
            quantize: None,
            resumes: false,
        }
    }
}

impl TrainerBuilder {
    /// The ceiling on memory; by default, what is free. On CPU, any other needs the [`Allocator`](crate::Allocator).
    pub fn budget(mut self, budget: impl Into<Budget>) -> Self {
        self.settings.budget = budget.into();
        self
    }

    /// Which savings the planner may use.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// The type of the 16-bit regions.
    pub fn half(mut self, half: Half) -> Self {
        self.settings.half = half;
        self
    }

    /// By default, plain SGD.
    pub fn optimizer(mut self, optimizer: Optimizer) -> Self {
        self.settings.optimizer = optimizer;
        self
    }

    /// Gives some parameters a learning rate or a weight decay of their own. Where groups overlap, each setting is
    /// that of the last one which gives it.
    pub fn group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Plans for several calls of [`Trainer::backward`] before an update, which keep all the gradients all the time.
    pub fn accumulate(mut self, accumulate: bool) -> Self {
        self.settings.model.accumulates = accumulate;
        self
    }

    /// Writes nothing on standard error. Notices still go to [`Trainer::notices`].
    pub fn quiet(mut self, quiet: bool) -> Self {
        self.settings.silent = quiet;
        self
    }

    /// Calls `listener` with the share of the warm-up that is done: with 0 at its start, after each forward and each
    /// backward of a block, and with 1 at its end. The share never falls.
    pub fn on_warm_up(mut self, listener: impl Fn(f64) + 'static) -> Self {
        self.launch.listener = Some(Listener(Rc::new(listener)));
        self
    }

    /// By default, the CPU.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Trains as one of these processes, with the result of one alone. The model must say where a batch's rows are,
    /// with [`Model::rows_along`]. The largest batch is still the whole one, and the budget is each process's.
    ///
    /// Every process then makes the same calls: to build, step, evaluate and save. Each gives the same whole batch,
    /// or its own rows with [`Batch::dealt`]. They all get the same figures and the same errors, and the first writes
    /// the files and the notices. Predicting and reading tensors involve no other process.
    pub fn processes(mut self, processes: &Processes) -> Self {
        self.settings.processes = processes.clone();
        self
    }

    /// Lets f32 products on a GPU round their operands to TF32.
    pub fn tf32(self, allowed: bool) -> Self {
        Self { tf32: allowed, ..self }
    }

    /// Decides the initial weights and every dropout mask.
    pub fn seed(mut self, seed: u64) -> Self {
        self.launch.seed = seed;
        self
    }

    /// Starts from a safetensors or PyTorch file, or a folder that holds one, instead of random weights.
    /// Tensors that the model has no use for are named in [`Trainer::notices`].
    pub fn weights(mut self, path: impl Into<PathBuf>) -> Self {
        self.launch.start.origin = Some(Origin::Path(path.into()));
        self
    }

    /// As [`Self::weights`], from the variables that a `VarMap` has now. Training changes a copy of them.
    pub fn variables(mut self, variables: &VarMap) -> Self {
        self.launch.start.origin = Some(Origin::variables(variables));
        self
    }

    /// Lets the starting weights lack some parameters, which then start afresh, and have any other tensors: a
    /// backbone under a new head, say. [`Trainer::load_report`] lists both, and a notice sums them up.
    pub fn partial_weights(mut self, allowed: bool) -> Self {
        self.launch.start.is_partial = allowed;
        self
    }

    /// Says that the starting weights are those of the model's part called `name`, and leave that out of their names.
    pub fn weights_prefix(mut self, name: &str) -> Self {
        self.launch.start.prefix = Some(format!("{}.", name.trim_end_matches('.')));
        self
    }

    /// Goes on from a folder that [`Trainer::save_checkpoint`] gave, or from the newest whole one in a run's folder.
    /// The optimizer must be of the same kind, and have momentum if it had then. The groups and the quantising are
    /// the checkpoint's, and others are refused.
    pub fn resume(mut self, path: impl Into<PathBuf>) -> Self {
        self.launch.start.resume_from = Some(path.into());
        self.resumes = true;
        self
    }

    /// Whether to check each [`Foreign`](crate::layers::Foreign) module's gradients against finite
    /// differences before training. On by default.
    pub fn audit(mut self, audit: bool) -> Self {
        self.launch.checks = if audit { Checks::All } else { Checks::Result };
        self
    }

    /// Audits no block whose name starts with `prefix`: one with a deliberate `detach`, say.
    pub fn skip_audit(mut self, prefix: impl Into<String>) -> Self {
        self.skip_audit.push(prefix.into());
        self
    }

    /// Trains no parameter whose name starts with `prefix`. It then has no gradient or optimizer state.
    ///
    /// Here and wherever else the builder takes a prefix, a glob will do too: `*.bias`, `layers.[0-3]`.
    pub fn freeze(mut self, prefix: impl Into<String>) -> Self {
        self.settings.tuning.freeze.push(prefix.into());
        self
    }

    /// Trains low-rank adapters, and freezes the rest. A checkpoint then holds them alone.
    pub fn lora(mut self, lora: Lora) -> Self {
        self.settings.tuning.lora = Some(lora);
        self
    }

    /// How frozen matrices are held. By default they keep their file's type, which changes no result.
    pub fn quantize(mut self, quantize: Quantize) -> Self {
        self.quantize = Some(quantize);
        self
    }

    /// Whether the planner may read frozen weights from their file as they are needed, and on a GPU keep state in
    /// the host's memory. It may by default, and does so only where the budget needs it. No result changes.
    pub fn offload(mut self, allowed: bool) -> Self {
        self.settings.offload.allowed = allowed;
        self
    }

    /// Lets the planner keep trained weights, gradients, optimizer state and activations on this folder's disk.
    /// They go in a file with no name, which is gone when the trainer is, however the process ends.
    pub fn offload_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.offload.folder = Some(folder.into());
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
    pub fn reserve(mut self, bytes: Bytes) -> Self {
        self.settings.reserve = bytes;
        self
    }

    /// The plan, whether or not it fits. Allocates no model.
    pub fn plan(self) -> Result<Plan> {
        let mut planner = self.planner()?;
        planner.check_dealing()?;
        planner.first_plan()
    }

    /// [`Plan::minimum_budget`], without solving for a schedule.
    #[cfg(feature = "cli")]
    pub(crate) fn minimum(self) -> Result<Bytes> {
        let planner = self.planner()?;
        planner.minimum(&planner.candidates()?).map(|(minimum, _)| minimum)
    }

    /// The step that `plan` would take on the largest batch.
    #[cfg(feature = "cli")]
    pub(crate) fn foresee(self, plan: &Plan) -> Result<crate::trace::Trace> {
        let planner = self.planner()?;
        planner.foresee(plan, &planner.settings.largest)
    }

    /// What each budget would get in this mode.
    #[cfg(feature = "cli")]
    pub(crate) fn sweep(self) -> Result<Vec<super::Tradeoff>> {
        self.budget(Budget::Minimum).planner()?.sweep()
    }

    fn planner(#[allow(unused_mut, reason = "only the command changes it")] mut self) -> Result<Planner> {
        let backend = self.backend()?;
        // A GPU that is elsewhere has a host of its own, which is taken to be large enough.
        #[cfg(feature = "cli")]
        self.absent_gpu.then(|| self.settings.offload.host = Some(Bytes::new(u64::MAX)));
        let backend = backend.among(&self.settings.processes, None);
        Planner::new(self.resolved(true)?.0, backend)
    }

    /// Plans, allocates the model, and proves the plan with a step that leaves no trace.
    ///
    /// A budget that cannot be met is [`Error::Budget`](crate::Error::Budget), before the model is allocated.
    pub fn build(self) -> Result<Trainer> {
        let backend = self.settings.processes.together(|| self.backend())?;
        self.build_on(backend)
    }

    pub(crate) fn build_on(self, backend: Backend) -> Result<Trainer> {
        let processes = self.settings.processes.clone();
        processes.together(|| {
            let collectives = processes.connect(backend.kernels().device())?;
            let (settings, launch) = self.resolved(false)?;
            launch.trainer(settings, backend.among(&processes, collectives))
        })
    }

    fn backend(&self) -> Result<Backend> {
        let backend = Backend::tuned(&self.device)?;
        #[cfg(feature = "cli")]
        let backend = if self.absent_gpu { Backend::absent_gpu() } else { backend };
        backend.kernels().allow_tf32(self.tf32);
        Ok(backend)
    }

    /// Checks the settings, and applies those that change the model.
    fn resolved(self, is_for_plan: bool) -> Result<(Settings, Launch)> {
        let Self { mut settings, mut launch, mut quantize, .. } = self;
        settings.optimizer.check()?;
        settings.largest.check_within(&settings.largest, &settings.model.inputs)?;
        settings.largest = settings.largest.placeholder()?;
        if settings.processes.count() > 1 {
            let own =
                settings.largest.largest_hand(settings.model.dealing_dimension()?, &settings.processes)?;
            settings.whole_batch = Some(std::mem::replace(&mut settings.largest, own));
            settings.silent |= !settings.processes.is_first();
        }
        let mut saved_groups = None;
        if let Some(state) = launch.start.find_checkpoint()?
            && let Some(checkpoint) = &launch.start.checkpoint
        {
            quantize = state.quantize(checkpoint, quantize)?;
            settings.schedule = state.schedule().filter(|_| state.processes() == settings.processes.count());
            saved_groups = state.groups;
        }
        settings.tuning.quantize = quantize.unwrap_or_default();

        if let Some(folder) = settings.offload.folder.as_ref().filter(|_| settings.offload.allowed) {
            check_folder(folder)?;
        }
        launch.start.open_adapter(&settings.tuning)?;

        let model = &mut settings.model;
        launch.start.redeclare(&mut model.parameters)?;
        // How frozen weights are held follows from their file. Others are opened once the budget is known to fit.
        if settings.tuning.freezes() || launch.start.initial.adapter.is_some() {
            let opened = launch.start.open_base(&model.parameters);
            // A plan can be made before the file is there.
            opened.or_else(|error| if is_for_plan { Ok(()) } else { Err(error) })?;
        }
        let notices =
            settings.tuning.apply(Rc::make_mut(&mut model.parameters), &launch.start.initial, true)?;
        launch.start.notices.extend(notices);
        settings.groups = Groups::new(self.groups, settings.optimizer, &model.parameters)?;
        if let Some(saved) = saved_groups {
            let saved = Groups::new(saved, settings.optimizer, &model.parameters)?;
            settings.groups.check_continues(&saved, &model.parameters)?;
            settings.groups = saved;
        } else if !self.resumes {
            settings.groups.check_picks(&model.parameters)?;
        }
        for prefix in &self.keep_f32 {
            let names: Vec<&str> = model.links.iter().map(|link| &*link.block.name).collect();
            for index in matching(&names, prefix, "keep_f32", "block")? {
                model.links[index].block.f32_only = true;
            }
        }
        for prefix in &self.skip_audit {
            let names: Vec<&str> = model.links.iter().map(|link| &*link.block.name).collect();
            for index in matching(&names, prefix, "skip_audit", "block")? {
                model.links[index].block.audited = false;
            }
        }
        Ok((settings, launch))
    }
}
