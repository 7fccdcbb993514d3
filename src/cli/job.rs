//! A config, turned into data, a model and a trainer's settings.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use candle_core::{DType, Device};

use super::args::Flags;
use super::output::note;
use super::prediction::Translator;
use super::tasks::{self, Accuracy, Kind, Setup};
use super::{defaults, hub, tuning, weights};
use crate::checkpoint::{Checkpoint, Draft, Source, StoredTensors, Weights, run_of_best};
use crate::config::Config;
use crate::data::{Allowance, Data, HostBatch, Task};
use crate::report::Subject;
use crate::train::{Base, Part};
use crate::{
    Batch, Bytes, Lora, Model, Optimizer, ParameterGroup, Plan, Processes, Result, Trainer, TrainerBuilder,
    device,
};

/// Time steps from which a plan takes more than a few seconds.
const SLOW_TO_PLAN: usize = 5000;

#[derive(Clone)]
pub(super) struct Job {
    pub config: Config,
    pub data: Arc<Data>,
    pub device: Device,
    pub processes: Processes,
    /// Of the largest batch.
    pub rows: usize,
    /// Whether this plans for a GPU that is not there.
    pub absent_gpu: bool,
    /// Whether the model has an output layer of its own although its `config.json` says that it is tied.
    untied: bool,
    /// The starting weights, if they have been opened to settle that.
    source: Option<Arc<Source>>,
    /// What is known of them, if some stay frozen: their type is then part of the plan.
    base: Base,
}

impl Job {
    pub(super) fn new(data: Data, config: Config, device: Device) -> Self {
        Self {
            rows: data.largest_batch(),
            data: Arc::new(data),
            config,
            device,
            processes: Processes::default(),
            absent_gpu: false,
            untied: false,
            source: None,
            base: Base::Random,
        }
    }

    pub(super) fn open(path: &Path, flags: &Flags) -> Result<Self> {
        Self::on(false, path, flags)
    }

    /// As [`Self::open`], but a GPU need not be there.
    pub(super) fn for_planning(path: &Path, flags: &Flags) -> Result<Self> {
        Self::on(device::is_absent_card(&flags.device), path, flags)
    }

    /// The same job with another batch size, to be planned but not run.
    pub(super) fn with_rows(&self, rows: usize) -> Self {
        Self { rows, ..self.clone() }
    }

    pub(super) fn device_name(&self) -> String {
        if self.absent_gpu { "cuda".into() } else { device::name(&self.device) }
    }

    pub(super) fn title(&self) -> String {
        format!("{} on {}, batches of {}", self.config.model.kind, self.device_name(), self.rows)
    }

    /// For the page.
    pub(super) fn subject(&self) -> Subject {
        Subject { title: self.title(), accuracy_name: self.accuracy().name }
    }

    fn on(absent_gpu: bool, path: &Path, flags: &Flags) -> Result<Self> {
        let device =
            device::select_for(if absent_gpu { "cpu" } else { &flags.device }, flags.processes.local_rank())?;
        let mut config = defaults::load(path, flags)?;
        let allowance = Allowance::new(config.plan.budget(), device.is_cpu() && !absent_gpu);
        let mut data = Data::open_within(&config, allowance)?;
        defaults::fit_to_data(&mut config, &mut data);
        defaults::check_context(&config, &data)?;
        let mut job =
            Self { absent_gpu, processes: flags.processes.clone(), ..Self::new(data, config, device) };
        if job.config.unset.has("optimizer.lr") {
            let rates = job.kind().rates(job.setup())?;
            job.config.optimizer.lr = Some(defaults::learning_rate(&job.config, rates, job.trained_share()?));
        }
        job.data.notices().into_iter().for_each(|notice| note(format_args!("note: {notice}")));
        if let steps @ SLOW_TO_PLAN.. = job.time_steps() {
            note(format_args!("note: planning walks each of {steps} time steps, which can take minutes"));
        }
        // An output layer of its own changes the plan. A fault in the weights is reported where they are
        // needed, since a run that resumes can do without them.
        if job.tied_output().is_some()
            && let Ok(Some(path)) = job.visible_weights()
        {
            job.source = job.open_weights(&path).ok();
        }
        job.look_at_frozen_weights();
        Ok(job)
    }

    /// The same job under more `--set`s, to be planned but not run. Of the data's keys, only the batch may change.
    pub(super) fn with_settings(&self, set: &[String]) -> Result<Self> {
        let mut job = Self { config: self.config.overridden(set, &tasks::specs())?, ..self.clone() };
        job.rows = job.rows.min(job.config.data.batch_size);
        job.look_at_frozen_weights();
        Ok(job)
    }

    /// The part of the model's own weights that `model.freeze` leaves to train.
    fn trained_share(&self) -> Result<f64> {
        let mut parameters = (*self.model()?.parameters).clone();
        // A prefix that matches nothing here may match an adapter. If not, the trainer refuses it.
        self.config.model.freeze.iter().for_each(|prefix| _ = parameters.freeze(prefix));
        let [all, trained] = parameters.counts();
        Ok(trained as f64 / all as f64)
    }

    fn freezes(&self) -> bool {
        self.config.lora.is_on() || !self.config.model.freeze.is_empty()
    }

    /// Whether the starting weights can be matched to the data before the budget is known to hold that.
    pub(super) fn is_cheap_to_match(&self) -> bool {
        !self.data.labels().is_unread() && self.matching_bytes()[1] <= Bytes::mib(1)
    }

    /// Finds how frozen weights are stored, or else guesses it from `config.json`. It reports no fault.
    fn look_at_frozen_weights(&mut self) {
        if !self.freezes() || self.config.model.weights.is_none() || !matches!(self.base, Base::Random) {
            return;
        }
        let path = self.visible_weights().ok().flatten().filter(|_| self.is_cheap_to_match());
        let fitted = path.and_then(|path| self.fit_weights(&path).ok());
        let described = self.data.pretrained().map(|model| model.architecture());
        let named = described.and_then(|keys| keys.find("dtype").or(keys.find("torch_dtype"))?.as_str());
        let expected = match named {
            Some("bfloat16") => DType::BF16,
            Some("float16") => DType::F16,
            _ => DType::F32,
        };
        self.base = fitted.map_or(Base::Expected(expected), |weights| Base::Weights(Rc::new(weights)));
    }

    fn kind(&self) -> &'static dyn Kind {
        tasks::of(&self.config)
    }

    /// The time steps that planning walks through, many times over.
    pub(super) fn time_steps(&self) -> usize {
        let lengths = self.data.task().extents();
        if tasks::of(&self.config).is_recurrent() { lengths[0].max(lengths[1]) } else { 0 }
    }

    fn setup(&self) -> Setup<'_> {
        Setup { config: &self.config, data: &self.data, rows: self.rows, untied: self.untied }
    }

    fn tied_output(&self) -> Option<&'static str> {
        self.kind().tied_output(&self.data)
    }

    /// Where the starting weights lie, if there are any and they need no download.
    pub(super) fn visible_weights(&self) -> Result<Option<PathBuf>> {
        self.config.model.weights.as_deref().map_or(Ok(None), hub::without_download)
    }

    /// Opens the starting weights, and lets the model follow them.
    fn open_weights(&mut self, path: &Path) -> Result<Arc<Source>> {
        let source = Source::open(path)?;
        let conventions = self.kind().weights().conventions;
        self.untied =
            self.tied_output().is_some() && conventions.alias_differs(&source, &self.model()?.parameters)?;
        Ok(Arc::new(source))
    }

    /// The starting weights, which lie at `path`, checked against the model and the data.
    pub(super) fn fit_weights(&mut self, path: &Path) -> Result<Weights> {
        let source = self.source.take().map_or_else(|| self.open_weights(path), Ok)?;
        let mut fitted = weights::fit(source, self.kind().weights(), &self.model()?.parameters, &self.data)?;
        if let Some(output) = self.tied_output().filter(|_| self.untied) {
            fitted.notices.push(format!(
                "config.json says that the output layer is tied to the embedding, but the weights hold an `{output}` \
                 that differs from it; that one is used, and the model is untied"
            ));
        }
        Ok(fitted)
    }

    /// The settings of a new run, with any starting weights, which are downloaded if need be. The flag
    /// says whether those changed the model, and so any plan made before.
    pub(super) fn starting(&mut self, flags: &Flags) -> Result<(TrainerBuilder, bool)> {
        let was_untied = self.untied;
        let was_guessed = matches!(self.base, Base::Expected(_));
        if !matches!(self.base, Base::Weights(_))
            && let Some(name) = &self.config.model.weights
        {
            self.base = Base::Weights(Rc::new(self.fit_weights(&hub::local(name)?)?));
        }
        Ok((self.builder(flags)?, self.untied != was_untied || was_guessed))
    }

    /// The settings of a run that goes on from `checkpoint`. Its model counts over the starting weights',
    /// unless it is an adapter for them.
    pub(super) fn resuming(&mut self, checkpoint: &Checkpoint, flags: &Flags) -> Result<TrainerBuilder> {
        if checkpoint.is_adapter() {
            let named = self.config.model.weights.clone();
            weights::follow_adapter(&mut self.config.model, checkpoint)?;
            if self.config.model.weights != named {
                self.source = None;
                self.base = Base::Random;
            }
            return self.starting(flags).map(|(builder, _)| builder);
        }
        self.source = None;
        self.base = Base::Random;
        self.untied = match self.tied_output() {
            Some(output) => StoredTensors::open(&checkpoint.weights_path())?.get(output).is_some(),
            None => false,
        };
        self.builder(flags)
    }

    /// Adds to a checkpoint the model's `config.json` and tokenizer, if it has them.
    pub(super) fn describe_model(&self, draft: &mut Draft) -> Result<()> {
        self.data.describe_model(draft, self.kind().architecture_changes(self.setup()))
    }

    pub(super) fn steps(&self) -> u64 {
        self.config.train.total_steps(self.data.batches_per_epoch())
    }

    pub(super) fn model(&self) -> Result<Model> {
        self.kind().model(self.setup())
    }

    pub(super) fn translator(&self) -> Result<Option<Box<dyn Translator>>> {
        self.kind().translator(self.setup())
    }

    pub(super) fn accuracy(&self) -> Accuracy {
        self.kind().accuracy()
    }

    /// In words, what a `block` does to keep less for its backward, or to keep the `least`.
    pub(super) fn saving(&self, block: &str, least: bool) -> &'static str {
        let tiles = if least { "logits in the smallest tiles" } else { "logits in smaller tiles" };
        self.kind().recomputed_in(block, least).unwrap_or(tiles)
    }

    /// The type and the largest shape of each of the model's inputs.
    pub(super) fn inputs(&self) -> Vec<(DType, Vec<usize>)> {
        self.kind().inputs(self.setup())
    }

    /// The model's inputs, in the buffers that the reader filled.
    pub(super) fn batch(&self, host: HostBatch) -> Result<Batch> {
        self.kind().batch(host)
    }

    /// Bounds on what matching the starting weights to the data leaves held, and on what it holds for a moment.
    pub(super) fn matching_bytes(&self) -> [Bytes; 2] {
        weights::bytes(self.kind().weights(), &self.config.model, &self.data)
    }

    pub(super) fn optimizer(&self) -> Optimizer {
        type Setter = fn(Optimizer, f64) -> Optimizer;
        let config = &self.config.optimizer;
        let settings: [(Option<f64>, Setter); 6] = [
            (config.lr, Optimizer::learning_rate),
            (config.momentum, Optimizer::momentum),
            (config.weight_decay, Optimizer::weight_decay),
            (config.eps, Optimizer::epsilon),
            (config.alpha, Optimizer::alpha),
            (config.clip_norm, Optimizer::clip_norm),
        ];
        let base = Optimizer::new(config.kind)
            .decay(config.schedule, self.steps())
            .state(config.state)
            .warmup_steps(config.warmup_steps);
        let base = config.betas.map_or(base, |betas| base.betas(betas));
        settings
            .into_iter()
            .fold(base, |optimizer, (value, set)| value.map_or(optimizer, |value| set(optimizer, value)))
    }

    /// Whether each of several processes reads only its own rows of a batch.
    pub(super) fn deals_images(&self) -> bool {
        self.processes.count() > 1 && matches!(self.data.task(), Task::Images { .. })
    }

    /// What the data holds, and the batch that is being made ahead.
    pub(super) fn reserve(&self) -> Bytes {
        let batch = self.batch_bytes();
        // The plan has only this process's rows of the batch in use.
        let is_cut = self.processes.count() > 1 && !self.deals_images();
        self.data.resident_bytes(self.rows) + if is_cut { batch + batch } else { batch }
    }

    /// Of the rows that this process reads.
    fn batch_bytes(&self) -> Bytes {
        let size = |(dtype, dims): &(DType, Vec<usize>)| {
            dims.iter().fold(dtype.size_in_bytes(), |n, &dim| n.saturating_mul(dim))
        };
        let rows = if self.deals_images() { self.rows.div_ceil(self.processes.count()) } else { self.rows };
        let inputs = self.kind().inputs(Setup { rows, ..self.setup() });
        inputs.iter().map(|input| Bytes::new(size(input) as u64)).sum()
    }

    /// The part of the reserve that a tight budget may refuse: a next batch that is large enough to matter.
    fn optional_reserve(&self) -> Bytes {
        let batch = self.batch_bytes();
        let is_optional = self.device.is_cpu() && self.processes.count() == 1 && batch >= Bytes::mib(2);
        if is_optional && !self.absent_gpu { batch } else { Bytes::default() }
    }

    /// Whether `plan` has room for the next batch to be made during a step.
    pub(super) fn reads_ahead(&self, plan: &Plan) -> bool {
        plan.read_ahead == self.optional_reserve()
    }

    pub(super) fn builder(&self, flags: &Flags) -> Result<TrainerBuilder> {
        let Config { seed, model, plan, .. } = &self.config;
        let [row_maps, pairing] = self.matching_bytes();
        let mut builder = Trainer::builder(self.model()?, Batch::shaped(&self.inputs())?)
            .device(&self.device)
            .processes(&self.processes)
            .tf32(plan.tf32)
            .budget(plan.budget())
            .mode(plan.mode)
            .half(plan.half)
            .optimizer(self.optimizer())
            .seed(*seed)
            .reserve(self.reserve() - self.optional_reserve() + row_maps);
        builder.resumes = flags.resume || flags.resume_from.is_some();
        builder.settings.read_ahead = self.optional_reserve();
        builder = model.freeze.iter().fold(builder, |builder, prefix| builder.freeze(prefix));
        builder =
            builder.group(ParameterGroup::containing(&self.config.optimizer.no_decay).weight_decay(0.0));
        builder = plan.keep_f32.iter().fold(builder, |builder, prefix| builder.keep_f32(prefix));
        builder = builder.quantize(model.quantize).offload(plan.offload);
        builder = plan.offload_dir.iter().fold(builder, TrainerBuilder::offload_dir);
        if let Some(mut lora) = tuning::lora(&self.config) {
            lora.markers = self.data.added_tokens().to_vec();
            // A run that resumes can do without the adapter that it started from.
            let is_resuming = flags.resume || flags.resume_from.is_some();
            let start = tuning::starting_adapter(&self.config)?;
            let start = start.filter(|path| !is_resuming || run_of_best(path).unwrap_or(path).exists());
            builder = builder.lora(start.into_iter().fold(lora, Lora::weights));
        }
        builder.launch.start.initial.base = self.base.clone();
        builder.launch.start.initial.base_name.clone_from(&model.weights);
        builder.launch.quiet = true;
        builder.absent_gpu = self.absent_gpu;
        builder.settings.frugal = flags.compared;
        let matching = Part::new("matching the weights' vocabulary or classes", self.reserve() + pairing);
        builder.settings.host = self.data.host_use();
        if pairing.get() > 0 {
            builder.settings.host = builder.settings.host.or_opening_with(matching);
        }
        Ok(builder)
    }
}
