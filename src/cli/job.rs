//! A config, turned into data, a model and a trainer's settings.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::args::Flags;
use super::output::note;
use super::{hub, weights};
use crate::checkpoint::{Checkpoint, Draft, MODEL, Source, StoredTensors, Weights};
use crate::config::{Config, DataKind, ModelConfig, ModelKind, Pretrained};
use crate::data::{Allowance, Data, HostBatch, Task};
use crate::models::NO_TARGET;
use crate::models::char_rnn::CharRnn;
use crate::models::llama::{self, Llama};
use crate::models::resnet::{self, RESNET18, RESNET34, RESNET50, ResNet};
use crate::models::seq2seq::{self, Seq2Seq};
use crate::report::Subject;
use crate::train::Part;
use crate::{Batch, Bytes, Model, Optimizer, Result, Trainer, TrainerBuilder, device};

#[derive(Clone)]
pub(super) struct Job {
    pub config: Config,
    pub data: Arc<Data>,
    pub device: Device,
    /// Of the largest batch.
    pub rows: usize,
    /// Whether this plans for a card that is not there.
    pub absent_gpu: bool,
    /// Whether a causal-lm has an output layer of its own although its `config.json` says that it is tied.
    untied: bool,
    /// The starting weights, if they have been opened to settle that.
    source: Option<Arc<Source>>,
}

impl Job {
    pub(super) fn new(data: Data, config: Config, device: Device) -> Self {
        Self {
            rows: data.largest_batch(),
            data: Arc::new(data),
            config,
            device,
            absent_gpu: false,
            untied: false,
            source: None,
        }
    }

    pub(super) fn open(path: &Path, flags: &Flags) -> Result<Self> {
        Self::on(false, path, flags)
    }

    /// As [`Self::open`], but a card need not be there.
    pub(super) fn for_planning(path: &Path, flags: &Flags) -> Result<Self> {
        Self::on(device::is_absent_card(&flags.device), path, flags)
    }

    /// The same job with another batch size, to be planned but not run.
    pub(super) fn with_rows(&self, rows: usize) -> Self {
        Self { rows, ..self.clone() }
    }

    pub(super) fn title(&self) -> String {
        let device = if self.absent_gpu { "cuda".into() } else { device::name(&self.device) };
        format!("{} on {device}, batches of {}", self.config.model.kind, self.rows)
    }

    /// For the page.
    pub(super) fn subject(&self) -> Subject {
        Subject { title: self.title(), accuracy_name: self.data.task().accuracy_name() }
    }

    fn on(absent_gpu: bool, path: &Path, flags: &Flags) -> Result<Self> {
        let (mut config, notice) = Config::load_with_notice(path, &flags.overrides())?;
        notice.iter().for_each(|notice| note(format_args!("note: {notice}")));
        let device = device::select(if absent_gpu { "cpu" } else { &flags.device })?;
        if let ModelConfig {
            kind: ModelKind::CausalLm, config: named @ None, weights: Some(weights), ..
        } = &mut config.model
        {
            *named = hub::architecture(weights)?;
        }
        let allowance = Allowance::new(config.plan.budget(), device.is_cpu() && !absent_gpu);
        let mut job =
            Self { absent_gpu, ..Self::new(Data::open_within(&config, allowance)?, config, device) };
        let of_model = job.data.pretrained().into_iter().flat_map(|model| model.notices.clone());
        of_model.chain(job.data.notices()).for_each(|notice| note(format_args!("note: {notice}")));
        // An output layer of its own changes the plan. A fault in the weights is reported where they are
        // needed, since a run that resumes can do without them.
        if job.says_tied()
            && let Ok(Some(path)) = job.visible_weights()
        {
            job.source = job.open_weights(&path).ok();
        }
        Ok(job)
    }

    fn says_tied(&self) -> bool {
        self.data.pretrained().is_some_and(|model| model.sizes.tied)
    }

    /// Where the starting weights lie, if there are any and they need no download.
    pub(super) fn visible_weights(&self) -> Result<Option<PathBuf>> {
        self.config.model.weights.as_deref().map_or(Ok(None), hub::without_download)
    }

    /// Opens the starting weights, and lets the model follow them.
    fn open_weights(&mut self, path: &Path) -> Result<Arc<Source>> {
        let source = Source::open(path)?;
        self.untied =
            self.says_tied() && llama::CONVENTIONS.alias_differs(&source, &self.model()?.parameters)?;
        Ok(Arc::new(source))
    }

    /// The starting weights, which lie at `path`, checked against the model and the data.
    pub(super) fn fit_weights(&mut self, path: &Path) -> Result<Weights> {
        let source = self.source.take().map_or_else(|| self.open_weights(path), Ok)?;
        let mut fitted = weights::fit(source, self.config.model.kind, &self.model()?.parameters, &self.data)?;
        if self.untied {
            fitted.notices.push(format!(
                "config.json says that the output layer is tied to the embedding, but the weights hold an `{}` \
                 that differs from it; that one is used, and the model is untied",
                llama::OUTPUT_WEIGHT
            ));
        }
        Ok(fitted)
    }

    /// The settings of a new run, with any starting weights, which are downloaded if need be. The flag
    /// says whether those changed the model, and so any plan made before.
    pub(super) fn starting(&mut self, flags: &Flags) -> Result<(TrainerBuilder, bool)> {
        let was_untied = self.untied;
        let path = self.config.model.weights.as_deref().map(hub::local).transpose()?;
        let fitted = path.map(|path| self.fit_weights(&path)).transpose()?;
        let mut builder = self.builder(flags)?;
        builder.launch.start.weights = fitted.map(Rc::new);
        Ok((builder, self.untied != was_untied))
    }

    /// The settings of a run that goes on from `checkpoint`, whose model counts over the starting weights'.
    pub(super) fn resuming(&mut self, checkpoint: &Checkpoint, flags: &Flags) -> Result<TrainerBuilder> {
        self.source = None;
        self.untied = self.says_tied()
            && StoredTensors::open(&checkpoint.path().join(MODEL))?.get(llama::OUTPUT_WEIGHT).is_some();
        self.builder(flags)
    }

    /// Adds to a checkpoint the files that describe a causal-lm.
    pub(super) fn describe_model(&self, draft: &mut Draft) -> Result<()> {
        self.data.pretrained().map_or(Ok(()), |model| model.save(draft, model.sizes.tied && !self.untied))
    }

    pub(super) fn steps(&self) -> u64 {
        self.config.train.total_steps(self.data.batches_per_epoch())
    }

    pub(super) fn model(&self) -> Result<Model> {
        let config = &self.config;
        match self.data.task() {
            Task::Images { classes, .. } => resnet(config).model(classes, config.data.mean, config.data.std),
            Task::Sequences { source_vocab, target_vocab, source_length, target_length } => {
                seq2seq(config, [source_vocab, target_vocab], [source_length, target_length]).model()
            }
            Task::Text { vocab, length } => match self.data.pretrained() {
                Some(Pretrained { sizes, .. }) => {
                    Llama { tied: sizes.tied && !self.untied, ..sizes.clone() }.model()
                }
                // Only a text's rows go on from one batch to the next.
                None => {
                    let streams = (config.data.kind == DataKind::Text).then_some(self.rows);
                    char_rnn(config, vocab).model(length, streams)
                }
            },
        }
    }

    /// In words, what a `block` does to keep less for its backward, or to keep the `least`.
    pub(super) fn saving(&self, block: &str, least: bool) -> &'static str {
        let tiles = if least { "logits in the smallest tiles" } else { "logits in smaller tiles" };
        let inside = match self.config.model.kind {
            ModelKind::CausalLm => llama::recomputed_in(block),
            ModelKind::Seq2seq | ModelKind::CharRnn => None,
            _ => resnet::recomputed_in(block, least),
        };
        inside.unwrap_or(tiles)
    }

    /// The type and the largest shape of each of the model's inputs.
    pub(super) fn inputs(&self) -> Vec<(DType, Vec<usize>)> {
        let rows = self.rows;
        let labels = (DType::U32, vec![rows]);
        match self.data.task() {
            Task::Images { height, width, floats: true, .. } => {
                vec![(DType::F32, vec![rows, 3, height, width]), labels]
            }
            Task::Images { height, width, .. } => vec![(DType::U8, vec![rows, height, width, 3]), labels],
            Task::Text { length, .. } if self.config.model.kind == ModelKind::CharRnn => {
                vec![(DType::U32, vec![length, rows]); 2]
            }
            Task::Text { length, .. } => vec![(DType::U32, vec![rows, length]); 2],
            Task::Sequences { source_length, target_length, .. } => {
                [source_length, target_length, target_length]
                    .map(|length| (DType::U32, vec![length, rows]))
                    .into()
            }
        }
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
            .warmup_steps(config.warmup_steps);
        let base = config.betas.map_or(base, |betas| base.betas(betas));
        settings
            .into_iter()
            .fold(base, |optimizer, (value, set)| value.map_or(optimizer, |value| set(optimizer, value)))
    }

    /// What the data holds, and the batch that is being made ahead.
    pub(super) fn reserve(&self) -> Bytes {
        let size = |(dtype, dims): &(DType, Vec<usize>)| {
            dims.iter().fold(dtype.size_in_bytes(), |n, &dim| n.saturating_mul(dim))
        };
        self.data.resident_bytes(self.rows)
            + self.inputs().iter().map(|input| Bytes::new(size(input) as u64)).sum()
    }

    pub(super) fn builder(&self, flags: &Flags) -> Result<TrainerBuilder> {
        let Config { seed, model, plan, .. } = &self.config;
        let [row_maps, pairing] = weights::bytes(model, &self.data);
        let mut builder = Trainer::builder(self.model()?, Batch::shaped(&self.inputs())?)
            .device(&self.device)
            .tf32(plan.tf32)
            .budget(plan.budget())
            .mode(plan.mode)
            .half(plan.half)
            .optimizer(self.optimizer())
            .seed(*seed)
            .reserve(self.reserve() + row_maps);
        builder = model.freeze.iter().fold(builder, |builder, prefix| builder.freeze(prefix));
        builder = plan.keep_f32.iter().fold(builder, |builder, prefix| builder.keep_f32(prefix));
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

pub(super) fn resnet(config: &Config) -> ResNet {
    match config.model.kind {
        ModelKind::Resnet34 => RESNET34,
        ModelKind::Resnet50 => RESNET50,
        _ => RESNET18,
    }
}

pub(super) fn seq2seq(config: &Config, vocabularies: [usize; 2], lengths: [usize; 2]) -> Seq2Seq {
    let ModelConfig { embedding, hidden, attention, dropout, .. } = config.model;
    Seq2Seq { vocabularies, lengths, embedding, hidden, attention, dropout: dropout as f32 }
}

pub(super) fn char_rnn(config: &Config, vocab: usize) -> CharRnn {
    let ModelConfig { embedding, hidden, layers, cell, dropout, .. } = config.model;
    CharRnn { vocab, embedding, hidden, layers, cell, dropout: dropout as f32 }
}

/// The model's inputs, in the buffers that the reader filled.
pub(super) fn batch(host: HostBatch) -> Result<Batch> {
    let (images, labels) = match host {
        HostBatch::Tokens { source, target, rows } => return seq2seq::batch(source, target, rows),
        HostBatch::Text { inputs, targets, rows, time_major } => {
            let count = targets.iter().filter(|&&id| id != NO_TARGET).count();
            let [inputs, targets] = [inputs, targets].map(|ids| {
                let ids = Tensor::from_vec(ids, (rows, ()), &Device::Cpu)?;
                if time_major { ids.t()?.contiguous() } else { Ok(ids) }
            });
            return Ok(Batch::new([inputs?, targets?]).with_count(count));
        }
        HostBatch::Pixels { pixels, labels, height, width } => {
            (Tensor::from_vec(pixels, (labels.len(), height, width, 3), &Device::Cpu)?, labels)
        }
        HostBatch::Floats { values, labels, height, width } => {
            (Tensor::from_vec(values, (labels.len(), 3, height, width), &Device::Cpu)?, labels)
        }
    };
    Ok(Batch::new([images, Tensor::new(labels, &Device::Cpu)?]))
}
