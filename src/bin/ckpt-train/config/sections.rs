//! Every section of a config but `[model]` and `[data]`.

use std::path::PathBuf;

use ckpt_train::{Budget, Decay, Half, Mode, OptimizerKind, OptimizerState, Result};
use serde::Serialize;

use super::limits;
use super::settings::Settings;
use super::value::{Given, array, choice, flag, fraction, list, not_negative, positive, text, whole};

/// `[optimizer]`. `None` stands for PyTorch's default, which depends on the kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct OptimizerConfig {
    pub(crate) kind: OptimizerKind,
    pub(crate) lr: Option<f64>,
    pub(crate) momentum: Option<f64>,
    pub(crate) weight_decay: Option<f64>,
    /// Parts of names.
    pub(crate) no_decay: Vec<String>,
    pub(crate) eps: Option<f64>,
    pub(crate) alpha: Option<f64>,
    pub(crate) betas: Option<[f64; 2]>,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) schedule: Decay,
    pub(crate) warmup_steps: u64,
    pub(crate) state: OptimizerState,
}

impl OptimizerConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let usual =
            if settings.has("optimizer.momentum") { OptimizerKind::Sgd } else { OptimizerKind::AdamW };
        Ok(Self {
            state: settings.get("optimizer.state", choice)?.unwrap_or_default(),
            kind: settings.get("optimizer.kind", choice)?.unwrap_or(usual),
            lr: settings.get("optimizer.lr", not_negative)?,
            momentum: settings.get("optimizer.momentum", fraction)?,
            weight_decay: settings.get("optimizer.weight_decay", not_negative)?,
            no_decay: settings.get("optimizer.no_decay", list(text))?.unwrap_or_default(),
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
    /// In validations, and never zero.
    pub(crate) patience: Option<u64>,
}

impl TrainConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            steps: settings.get("train.steps", whole(0..=limits::STEPS))?,
            epochs: settings.get("train.epochs", whole(0..=limits::STEPS))?,
            validate_every: settings.get("train.validate_every", whole(1..=limits::STEPS))?,
            patience: settings.get("train.patience", whole(1..=limits::STEPS))?,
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
    pub(crate) offload: bool,
    /// As it was written: relative to the working directory.
    pub(crate) offload_dir: Option<PathBuf>,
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
            offload: settings.get("plan.offload", flag)?.unwrap_or(true),
            offload_dir: settings.get("plan.offload_dir", text)?.map(PathBuf::from),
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
