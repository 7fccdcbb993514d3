//! Gathers a predictor's settings, plans its passes and loads its weights.

use std::path::PathBuf;
use std::rc::Rc;

use candle_core::{DType, Device};

use super::batching;
use super::predictor::Predictor;
use crate::checkpoint::Checkpoint;
use crate::engine::{Precision, Pruned, Purpose, Schedule};
use crate::ops::Backend;
use crate::ops::transfer::check_folder;
use crate::params::Store;
use crate::plan::{ForwardPass, Planner, Registration, Settings, take_turn};
use crate::random::Key;
use crate::train::{SavedState, shared_setters};
use crate::weights::{Loader, Weights};
use crate::{Batch, Bytes, Error, Lora, Mode, Model, Notices, Quantize, Result};

/// Sets up a [`Predictor`]. Made by [`Predictor::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PredictorBuilder {
    /// Its model gives the parameters, and the loss if there is one.
    settings: Settings,
    has_loss: bool,
    models: Vec<(Model, Batch)>,
    loader: Loader,
    quantize: Option<Quantize>,
    device: Device,
}

impl Predictor {
    /// Starts setting up a predictor of the values that [`Model::with_outputs`] has named.
    ///
    /// Only the blocks that they depend on run. `largest`, and every later batch, has either all the model's
    /// inputs, or in their order just those that these blocks read.
    pub fn builder(model: Model, largest: Batch) -> PredictorBuilder {
        Self::of_weights(model.clone()).also(model, largest)
    }

    /// Starts setting up one that can [evaluate](Self::evaluate) a model with a loss. From a checkpoint it takes the
    /// run's precisions and micro-batches, and so gives the run's figures in no more memory.
    pub fn evaluator(model: Model, largest: Batch) -> PredictorBuilder {
        let settings = Settings::new(model.clone(), largest);
        PredictorBuilder { settings, has_loss: true, ..Self::of_weights(model) }
    }

    /// Starts setting up one that runs nothing, and only gives the model's [tensors](Self::tensors).
    pub fn of_weights(model: Model) -> PredictorBuilder {
        PredictorBuilder {
            settings: Settings::new(model, Batch::new([])),
            has_loss: false,
            models: Vec::new(),
            loader: Loader::default(),
            quantize: None,
            device: Device::Cpu,
        }
    }
}

impl PredictorBuilder {
    shared_setters!();

    /// Adds a model over a clone of the same [`Parameters`](crate::Parameters), such as a decoder's step beside
    /// its encoder. The two share their weights and the budget.
    pub fn also(mut self, model: Model, largest: Batch) -> Self {
        self.models.push((model, largest));
        self
    }

    /// The weights in a trainer's checkpoint, or in the newest whole one in a run's folder.
    /// A LoRA checkpoint's frozen weights are taken from where they were, unless [`Self::weights`] names them.
    pub fn checkpoint(mut self, path: impl Into<PathBuf>) -> Self {
        self.loader.checkpoint_path = Some(path.into());
        self
    }

    /// As [`Self::checkpoint`], for one whose weights [`Checkpoint::find`] has verified.
    pub fn found_checkpoint(mut self, checkpoint: &Checkpoint) -> Self {
        self.loader.checkpoint = Some(checkpoint.clone());
        self
    }

    /// A LoRA adapter in PEFT's format, on top of [`Self::weights`].
    pub fn adapter(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.tuning.lora = Some(Lora::default().weights(folder));
        self
    }

    /// Loads the weights. A budget that cannot be met is [`Error::Budget`], before they are allocated.
    pub fn build(self) -> Result<Predictor> {
        self.build_batched(1, Bytes::default(), |_| Ok(Vec::new()))
    }

    /// As [`Self::build`], with further models that take as many rows at a time as there is room for, from 1 to
    /// `most`. [`Predictor::rows`] tells how many. The least budget is that of one row.
    ///
    /// `models` gives them for a number of rows, each with its largest batch. They count on from those of
    /// [`Self::also`]. Each row after the first adds `row_bytes` to [`Self::reserve`].
    pub fn build_batched(
        mut self,
        most: usize,
        row_bytes: Bytes,
        models: impl Fn(usize) -> Result<Vec<(Model, Batch)>>,
    ) -> Result<Predictor> {
        let fixed = self.models.len();
        self.models.extend(models(1)?);
        self.check()?;
        let _turn = take_turn();
        let backend = Backend::tuned(&self.device)?;
        let saved = self.loader.find_checkpoint(&[])?.as_ref().map(SavedState::read).transpose()?;
        self.prepare()?;
        let undeclared = self.settings.model.parameters.clone();
        self.declare()?;

        let trained = saved.as_ref().and_then(SavedState::schedule);
        let loss = self.has_loss.then(|| self.loss_pass(trained, &backend)).transpose()?;
        let (single, parameters) = (std::mem::take(&mut self.models), self.settings.model.parameters.clone());
        let budget = self.settings.host_budget(&self.device);
        let passes_for = |rows| {
            let mut all = single.clone();
            if rows > 1 {
                all.truncate(fixed);
                for (mut model, largest) in models(rows)? {
                    model.parameters = undeclared.clone();
                    all.push((model.prepared(&largest, Purpose::Predict, budget)?, largest));
                }
            }
            let parts = all.into_iter().map(|(mut model, largest)| {
                model.parameters = parameters.clone();
                needed_part(&model, &largest)
            });
            let (parts, mut passes): (Vec<_>, Vec<_>) = parts.collect::<Result<_>>()?;
            passes.extend(loss.clone());
            Ok::<_, Error>((parts, passes))
        };

        let mut planner = Planner::new(self.settings, backend)?;
        // A budget is the whole process's, so a live trainer's holds here too.
        planner.others.budget = Registration::new(self.device.location()).others().budget;
        let (rows, plan) = batching::plan(&mut planner, most, row_bytes, |rows| Ok(passes_for(rows)?.1))?;
        let (parts, passes) = passes_for(rows)?;
        let Planner { settings: Settings { model, offload, mut notices, .. }, backend, .. } = planner;
        let folder = offload.folder.clone().filter(|_| plan.disk_bytes().get() > 0);
        folder.as_deref().map_or(Ok(()), check_folder)?;
        plan.offload.check_room(&offload)?;
        backend.kernels().gauge().settle(plan.predicted_peak(), plan.budget())?;

        let store = Store::placed(model.parameters, &backend, &plan.placement, folder)?;
        let key = Key::new(saved.map_or(0, |state| state.seed)).named("weights");
        self.loader.check_frozen(&self.loader.load(&store, key, |_| true)?)?;
        backend.guard(backend.can_measure().then_some(plan.budget()));
        notices.extend(self.loader.notices);
        Ok(Predictor { store, parts, passes, rows, plan, notices })
    }

    /// Finds the blocks of captured models, and how they use the parameters.
    fn prepare(&mut self) -> Result<()> {
        let budget = self.settings.host_budget(&self.device);
        let Settings { model: first, largest, .. } = &mut self.settings;
        if self.has_loss {
            *first = first.clone().prepared(largest, Purpose::Evaluate, budget)?;
        }
        for (model, largest) in &mut self.models {
            model.parameters = first.parameters.clone();
            *model = model.clone().prepared(largest, Purpose::Predict, budget)?;
            first.parameters = model.parameters.clone();
        }
        Ok(())
    }

    /// Opens the weights, and gives the parameters their adapters and their forms.
    fn declare(&mut self) -> Result<()> {
        // An adapter may be merged into other weights than it ran on.
        let runs = self.has_loss || !self.models.is_empty();
        let Self { loader, settings: Settings { model, tuning, .. }, .. } = self;
        loader.open_adapter(tuning.lora.as_ref())?;
        // A whole model's checkpoint holds the quantised values themselves.
        if let Some(checkpoint) = loader.adapter.as_ref().and_then(|file| file.checkpoint.as_ref())
            && let state = SavedState::read(checkpoint)?
            && state.quantize != Some(Quantize::None)
            && (runs || self.quantize.is_none())
        {
            self.quantize = state.quantize(checkpoint, self.quantize)?;
        }
        tuning.quantize = self.quantize.unwrap_or_default();
        loader.redeclare(&mut model.parameters)?;
        loader.open_base(&model.parameters)?;
        let parameters = Rc::make_mut(&mut model.parameters);
        tuning.apply(parameters, loader, false)?;
        if parameters.has_modules() {
            // A module with nothing to train is measured without its gradients.
            parameters.freeze_all();
        }
        Ok(())
    }

    /// In the precisions and the micro-batches of `trained`, if that is a schedule of this model.
    fn loss_pass(&self, trained: Option<Schedule>, backend: &Backend) -> Result<ForwardPass> {
        let Settings { model, largest, mode, .. } = &self.settings;
        let blocks = model.links.len();
        let trained = trained.filter(|trained| trained.precisions.len() == blocks);
        // This GPU may be older than the one that trained.
        let lacks_bf16 = !self.device.is_cpu() && backend.kernels().best_half() != DType::BF16;
        let is_allowed = |precision: &Precision| {
            !(matches!(mode, Mode::Baseline | Mode::Checkpoint)
                || (lacks_bf16 && *precision == Precision::Bf16))
        };
        let precisions = match &trained {
            Some(trained) => trained
                .precisions
                .iter()
                .map(|own| Some(*own).filter(is_allowed).unwrap_or(Precision::F32))
                .collect(),
            None => self
                .settings
                .half_before(backend, if matches!(mode, Mode::Amp | Mode::Both) { blocks } else { 0 }),
        };
        let micro_rows = trained.and_then(|trained| trained.micro_rows).filter(|&rows| rows > 0);
        let schedule = Schedule::forward(precisions, micro_rows);
        Ok(ForwardPass { model: model.clone(), largest: largest.placeholder()?, schedule })
    }

    fn check(&self) -> Result<()> {
        let first = self.settings.model.parameters.list();
        let has_checkpoint = self.loader.checkpoint_path.is_some() || self.loader.checkpoint.is_some();
        let fault = if self.models.iter().any(|(model, _)| !model.has_outputs()) {
            "a predictor's model must name what it gives, with Model::with_outputs"
        } else if self.models.iter().any(|(model, _)| model.parameters.list() != first) {
            "a predictor's models must all be built on clones of the same Parameters"
        } else if !has_checkpoint && self.loader.weights.is_none() {
            "a predictor needs weights: give PredictorBuilder::weights, variables or checkpoint"
        } else if has_checkpoint && self.settings.tuning.lora.is_some() {
            "a predictor takes a checkpoint or an adapter, not both; name the adapter's base with weights"
        } else {
            return Ok(());
        };
        Err(Error::Input(fault.into()))
    }
}

/// The blocks that a model's outputs need, and their pass in f32.
fn needed_part(model: &Model, largest: &Batch) -> Result<(Pruned, ForwardPass)> {
    let part = model.pruned()?;
    let largest = part.select(largest)?;
    largest.check_within(&largest, &part.model.inputs)?;
    let schedule = Schedule::forward(vec![Precision::F32; part.blocks.len()], None);
    let pass = ForwardPass { model: part.model.clone(), largest: largest.placeholder()?, schedule };
    Ok((part, pass))
}
