//! Every section of a config but `[data]`.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::settings::Settings;
use super::value::{
    Given, array, choice, flag, fraction, list, not_negative, path_or, positive, text, whole,
};
use super::{Pretrained, limits};
use crate::models::char_rnn::Cell;
use crate::{Budget, Decay, Half, Mode, OptimizerKind, Result};

/// A built-in network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ModelKind {
    Resnet18,
    Resnet34,
    Resnet50,
    Seq2seq,
    CharRnn,
    CausalLm,
}

impl ModelKind {
    pub(crate) fn takes_images(self) -> bool {
        matches!(self, Self::Resnet18 | Self::Resnet34 | Self::Resnet50)
    }

    /// Whether it predicts each token of a text from those before.
    pub(crate) fn continues_text(self) -> bool {
        matches!(self, Self::CharRnn | Self::CausalLm)
    }
}

impl fmt::Display for ModelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CharRnn => f.pad("char-rnn"),
            Self::CausalLm => f.pad("causal-lm"),
            _ => f.pad(&format!("{self:?}").to_lowercase()),
        }
    }
}

/// `[model]`. A model takes no notice of another kind's keys.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct ModelConfig {
    pub(crate) kind: ModelKind,
    pub(crate) classes: Option<usize>,
    /// An absolute path, or `hf:owner/name`.
    pub(crate) weights: Option<String>,
    /// Prefixes of the names of parameters that do not train.
    pub(crate) freeze: Vec<String>,
    pub(crate) embedding: usize,
    pub(crate) hidden: usize,
    pub(crate) attention: usize,
    pub(crate) dropout: f64,
    /// What the user asked for. The sizes to build with are in the data's task.
    pub(crate) vocab: Option<usize>,
    pub(crate) cell: Cell,
    pub(crate) layers: usize,
    /// Transformers' `config.json`: an absolute path, or `sample:NAME`.
    pub(crate) config: Option<String>,
}

impl ModelConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let width = |key| settings.get(key, whole(1..=limits::WIDTH));
        let missing =
            || settings.blame(&[], "model.kind is missing; `ckpt-train init` prints a whole config");
        let kind = settings.get("model.kind", choice)?.ok_or_else(missing)?;
        let [embedding, hidden] = if kind == ModelKind::CharRnn { [64, 256] } else { [500, 1000] };
        Ok(Self {
            kind,
            classes: settings.get("model.classes", whole(1..=limits::CLASSES))?,
            weights: settings.get("model.weights", path_or("hf:"))?,
            freeze: settings.get("model.freeze", list(text))?.unwrap_or_default(),
            embedding: width("model.embedding")?.unwrap_or(embedding),
            hidden: width("model.hidden")?.unwrap_or(hidden),
            attention: width("model.attention")?.unwrap_or(1000),
            dropout: settings.get("model.dropout", fraction)?.unwrap_or(0.0),
            vocab: settings.get("model.vocab", whole(3..=limits::VOCAB))?,
            cell: settings.get("model.cell", choice)?.unwrap_or(Cell::Lstm),
            layers: settings.get("model.layers", whole(1..=limits::LAYERS))?.unwrap_or(1),
            config: settings.get("model.config", path_or("sample:"))?,
        })
    }

    /// Reads a causal-lm's description. Other kinds have none.
    pub(crate) fn pretrained(&self) -> Result<Option<Pretrained>> {
        (self.kind == ModelKind::CausalLm).then(|| Pretrained::open(self)).transpose()
    }
}

/// `[optimizer]`. `None` stands for PyTorch's default, which depends on the kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct OptimizerConfig {
    pub(crate) kind: OptimizerKind,
    pub(crate) lr: Option<f64>,
    pub(crate) momentum: Option<f64>,
    pub(crate) weight_decay: Option<f64>,
    pub(crate) eps: Option<f64>,
    pub(crate) alpha: Option<f64>,
    pub(crate) betas: Option<[f64; 2]>,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) schedule: Decay,
    pub(crate) warmup_steps: u64,
}

impl OptimizerConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            kind: settings.get("optimizer.kind", choice)?.unwrap_or_default(),
            lr: settings.get("optimizer.lr", not_negative)?,
            momentum: settings.get("optimizer.momentum", fraction)?,
            weight_decay: settings.get("optimizer.weight_decay", not_negative)?,
            eps: settings.get("optimizer.eps", positive)?,
            alpha: settings.get("optimizer.alpha", fraction)?,
            betas: settings.get("optimizer.betas", array(fraction))?,
            clip_norm: settings.get("optimizer.clip_norm", positive)?,
            schedule: settings.get("optimizer.schedule", choice)?.unwrap_or_default(),
            warmup_steps: settings.get("optimizer.warmup_steps", whole(0..=limits::STEPS))?.unwrap_or(0),
        })
    }
}

/// `[train]`. At most one of `steps` and `epochs` is set.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct TrainConfig {
    pub(crate) steps: Option<u64>,
    pub(crate) epochs: Option<u64>,
    /// In steps, and never zero.
    pub(crate) validate_every: Option<u64>,
}

impl TrainConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            steps: settings.get("train.steps", whole(0..=limits::STEPS))?,
            epochs: settings.get("train.epochs", whole(0..=limits::STEPS))?,
            validate_every: settings.get("train.validate_every", whole(1..=limits::STEPS))?,
        })
    }

    /// The length of the run: one epoch unless the config says otherwise.
    pub(crate) fn total_steps(&self, batches_per_epoch: u64) -> u64 {
        self.steps.unwrap_or(self.epochs.unwrap_or(1).saturating_mul(batches_per_epoch))
    }
}

/// `[plan]`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct PlanConfig {
    /// As it was written, and known to parse.
    budget: Option<String>,
    pub(crate) mode: Mode,
    pub(crate) half: Half,
    pub(crate) keep_f32: Vec<String>,
    pub(crate) tf32: bool,
}

impl PlanConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let budget = |given: &Given| {
            let text = text(given).unwrap_or_else(|_| given.to_string());
            let parsed = text.parse::<Budget>();
            parsed.map(|_| text).map_err(|_| r#"a size such as "4GiB" or "512MB", or "min" or "free""#.into())
        };
        Ok(Self {
            budget: settings.get("plan.budget", budget)?,
            mode: settings.get("plan.mode", choice)?.unwrap_or_default(),
            half: settings.get("plan.half", choice)?.unwrap_or_default(),
            keep_f32: settings.get("plan.keep_f32", list(text))?.unwrap_or_default(),
            tf32: settings.get("plan.tf32", flag)?.unwrap_or(false),
        })
    }

    /// What is free, unless the config names a budget.
    pub(crate) fn budget(&self) -> Budget {
        self.budget.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default()
    }
}

/// `[checkpoint]`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct CheckpointConfig {
    /// As it was written: relative to the working directory.
    pub(crate) dir: Option<PathBuf>,
    /// In steps, and never zero.
    pub(crate) every: u64,
    /// Never zero.
    pub(crate) keep: usize,
    pub(crate) save: bool,
}

impl CheckpointConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            dir: settings.get("checkpoint.dir", text)?.map(PathBuf::from),
            every: settings.get("checkpoint.every", whole(1..=limits::STEPS))?.unwrap_or(500),
            keep: settings.get("checkpoint.keep", whole(1..=limits::STEPS as usize))?.unwrap_or(3),
            save: settings.get("checkpoint.save", flag)?.unwrap_or(true),
        })
    }
}
