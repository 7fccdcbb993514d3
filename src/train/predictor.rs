//! Predictions with no trainer: no gradients and no optimizer, inside a budget of their own.

use std::path::PathBuf;

use candle_core::{Device, Tensor};
use candle_nn::VarMap;

use super::inference::{ForwardPass, Inference, Limits, Loading};
use super::notices::Notices;
use super::offloading::Leave;
use super::refusal::HostUse;
use super::sharing::{self, Share};
use super::start::{Origin, Start};
use super::state::State;
use super::tuning::{Base, Tuning};
use crate::checkpoint::{Checkpoint, MODEL, STATE};
use crate::engine::Pruned;
use crate::memory::allocator;
use crate::{Batch, Budget, Bytes, Error, Lora, Model, Quantize, Result};

/// A model's weights, and room to run it forward in f32 within a budget.
///
/// ```no_run
/// # use ckpt_train::*;
/// # fn example(model: Model, largest: Batch, batch: Batch) -> Result<()> {
/// let builder = Predictor::builder(model.with_outputs(["logits"])?, largest);
/// let predictor = builder.checkpoint("runs/first").budget(Bytes::mib(256)).build()?;
/// let logits = &predictor.predict(&batch)?[0];
/// # Ok(()) }
/// ```
pub struct Predictor {
    inference: Inference,
    /// For each model, the part that its outputs need, and all its inputs.
    parts: Vec<(Pruned, Vec<String>)>,
    notices: Vec<String>,
}

/// Sets up a [`Predictor`]. Made by [`Predictor::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PredictorBuilder {
    models: Vec<(Model, Batch)>,
    start: Start,
    checkpoint: Option<PathBuf>,
    tuning: Tuning,
    quantize: Option<Quantize>,
    device: Device,
    budget: Budget,
    reserve: Bytes,
    offload: Leave,
    silent: bool,
}

impl Predictor {
    /// Starts setting up a predictor of the values that [`Model::with_outputs`] has named.
    ///
    /// Only the blocks that they depend on run. `largest`, and every later batch, has either all the model's
    /// inputs, or in their order just those that these blocks read.
    pub fn builder(model: Model, largest: Batch) -> PredictorBuilder {
        PredictorBuilder {
            models: vec![(model, largest)],
            start: Start::default(),
            checkpoint: None,
            tuning: Tuning::default(),
            quantize: None,
            device: Device::Cpu,
            budget: Budget::Free,
            reserve: Bytes::default(),
            offload: Leave::default(),
            silent: false,
        }
    }

    /// The model's outputs, on the predictor's device.
    pub fn predict(&self, batch: &Batch) -> Result<Vec<Tensor>> {
        self.predict_with(0, batch)
    }

    /// As [`Self::predict`], with another model. Those that [`PredictorBuilder::also`] added count from 1.
    pub fn predict_with(&self, model: usize, batch: &Batch) -> Result<Vec<Tensor>> {
        let count = self.parts.len();
        let unknown =
            || Error::Input(format!("there is no model {model}; the predictor has {count}, from 0"));
        let (part, inputs) = self.parts.get(model).ok_or_else(unknown)?;
        Ok(self.inference.run(model, &part.select(batch, inputs)?)?.0)
    }

    /// The budget in bytes, however it was named.
    pub fn budget(&self) -> Bytes {
        self.inference.budget
    }

    /// The most that has been held so far, in the budget's terms, as the system measures it.
    pub fn peak(&self) -> Bytes {
        self.inference.peak()
    }

    /// All that loading it guessed or passed over.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Predictor").field("budget", &self.budget()).finish_non_exhaustive()
    }
}

impl PredictorBuilder {
    /// Adds a model over a clone of the same [`Parameters`](crate::Parameters), such as a decoder's step beside
    /// its encoder. The two share their weights and the budget.
    pub fn also(mut self, model: Model, largest: Batch) -> Self {
        self.models.push((model, largest));
        self
    }

    /// As [`TrainerBuilder::weights`](crate::TrainerBuilder::weights).
    pub fn weights(mut self, path: impl Into<PathBuf>) -> Self {
        self.start.origin = Some(Origin::Path(path.into()));
        self
    }

    /// As [`TrainerBuilder::variables`](crate::TrainerBuilder::variables).
    pub fn variables(mut self, variables: &VarMap) -> Self {
        self.start.origin = Some(Origin::variables(variables));
        self
    }

    /// The weights in a trainer's checkpoint, or in the newest whole one in a run's folder.
    /// A LoRA checkpoint's frozen weights are taken from where they were, unless [`Self::weights`] names them.
    pub fn checkpoint(self, path: impl Into<PathBuf>) -> Self {
        Self { checkpoint: Some(path.into()), ..self }
    }

    /// A LoRA adapter in PEFT's format, on top of [`Self::weights`].
    pub fn adapter(mut self, folder: impl Into<PathBuf>) -> Self {
        self.tuning.lora = Some(Lora::default().weights(folder));
        self
    }

    /// How the matrices of linear layers are held. By default, as they were when a checkpoint's adapter was trained;
    /// if they were quantised then, any other way is refused.
    pub fn quantize(mut self, quantize: Quantize) -> Self {
        self.quantize = Some(quantize);
        self
    }

    /// The ceiling on memory; by default, what is free. On CPU, any other needs the [`Allocator`](crate::Allocator).
    pub fn budget(self, budget: impl Into<Budget>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// Leaves room in a CPU budget for what the rest of the program will hold, earlier predictions included.
    pub fn reserve(self, bytes: Bytes) -> Self {
        Self { reserve: bytes, ..self }
    }

    /// By default, the CPU.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Whether weights may be read from their file as they are needed, where the budget needs it. They may by default.
    pub fn offload(mut self, allowed: bool) -> Self {
        self.offload.allowed = allowed;
        self
    }

    /// Lets weights that cannot be read from a file as they are, such as quantised ones, wait on this folder's disk.
    pub fn offload_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.offload.folder = Some(folder.into());
        self
    }

    /// Writes nothing on standard error. Notices still go to [`Predictor::notices`].
    pub fn quiet(self, quiet: bool) -> Self {
        Self { silent: quiet, ..self }
    }

    /// Loads the weights. A budget that cannot be met is [`Error::Budget`], before they are allocated.
    pub fn build(mut self) -> Result<Predictor> {
        self.check()?;
        let _turn = sharing::take_turn();
        let mut seed = 0;
        if let Some(path) = &self.checkpoint {
            let passed_over = |damage| self.start.notices.push(format!("{damage}; trying the one before"));
            let checkpoint = Checkpoint::find(path, &[STATE, MODEL], passed_over)?;
            seed = State::read(self.start.checkpoint.insert(checkpoint))?.seed;
        }
        self.start.open_adapter(&self.tuning)?;
        // A whole model's checkpoint holds the quantised values themselves.
        if let Some(checkpoint) =
            self.start.initial.adapter.as_ref().and_then(|file| file.checkpoint.as_ref())
            && let state = State::read(checkpoint)?
            && state.quantize != Some(Quantize::None)
        {
            self.quantize = state.quantize(checkpoint, self.quantize)?;
        }
        self.tuning.quantize = self.quantize.unwrap_or_default();
        let mut parameters = self.models[0].0.parameters.clone();
        self.start.redeclare(&mut parameters)?;
        self.start.open_base(&parameters)?;

        let mut parts = Vec::new();
        let mut passes = Vec::new();
        for (mut model, largest) in self.models {
            model.parameters = parameters.clone();
            let part = model.pruned();
            let largest = part.select(&largest, &model.inputs)?;
            largest.check_within(&largest, &part.model.inputs)?;
            passes.push(ForwardPass::new(part.model.clone(), largest.placeholder()?));
            parts.push((part, model.inputs));
        }
        // A budget is the whole process's, so a live trainer's holds here too.
        let budget = match (self.budget, Share::new(self.device.location()).others().budget) {
            (Budget::Limit(own), Some(trainers)) => Budget::Limit(own.min(trainers)),
            (_, Some(trainers)) => Budget::Limit(trainers),
            (own, None) => own,
        };
        let limits = Limits {
            device: &self.device,
            budget,
            offload: self.offload,
            reserve: self.reserve,
            host: HostUse::default(),
            remedy: Some("a smaller batch"),
        };

        let mut notices = Notices::new(self.silent);
        if let Base::Weights(weights) = &self.start.initial.base {
            self.start.notices.extend(weights.notices.clone());
        }
        let mut loading = Loading::new(self.tuning, &|_, _| Ok(None));
        loading.initial = self.start.initial;
        loading.seed = seed;
        let mut inference = Inference::load(loading, passes, &limits)?;
        self.start
            .notices
            .drain(..)
            .chain(inference.notices.drain(..))
            .for_each(|notice| notices.add(notice));
        Ok(Predictor { inference, parts, notices: notices.all })
    }

    fn check(&self) -> Result<()> {
        let first = self.models[0].0.parameters.list();
        let fault = if self.models.iter().any(|(model, _)| !model.has_outputs()) {
            "a predictor's model must name what it gives, with Model::with_outputs"
        } else if self.models.iter().any(|(model, _)| model.parameters.list() != first) {
            "a predictor's models must all be built on clones of the same Parameters"
        } else if self.checkpoint.is_none() && self.start.origin.is_none() {
            "a predictor needs weights: give PredictorBuilder::weights, variables or checkpoint"
        } else if self.checkpoint.is_some() && self.tuning.lora.is_some() {
            "a predictor takes a checkpoint or an adapter, not both; name the adapter's base with weights"
        } else if self.device.is_cpu() && self.budget != Budget::Free && !allocator::is_installed() {
            "a budget on CPU needs ckpt_train::Allocator as the program's #[global_allocator]"
        } else {
            return Ok(());
        };
        Err(Error::Input(fault.into()))
    }
}
