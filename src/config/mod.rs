//! A run's settings: a TOML file and `--set` overrides in, checked values out.
//!
//! Every route to a [`Config`], a checkpoint's JSON included, passes through the same checks, so
//! the rest of the crate can rely on the ranges in [`limits`].

mod architecture;
mod data;
mod keys;
pub(crate) mod limits;
mod pretrained;
mod sections;
mod settings;
mod suggest;
mod template;
#[cfg(test)]
mod tests;
mod value;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub(crate) use self::data::{Column, DataConfig, DataKind, Tokens, TooLong};
#[cfg(test)]
use self::keys as sheet;
pub(crate) use self::pretrained::Pretrained;
pub(crate) use self::sections::{
    CheckpointConfig, ModelConfig, ModelKind, OptimizerConfig, PlanConfig, TrainConfig,
};
use self::settings::Settings;
pub(crate) use self::suggest::near_miss;
pub(crate) use self::template::template;
use crate::{Error, Result};

/// Everything that a config file says, with defaults filled in and input paths made absolute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub(crate) struct Config {
    pub(crate) seed: u64,
    pub(crate) model: ModelConfig,
    pub(crate) data: DataConfig,
    pub(crate) optimizer: OptimizerConfig,
    pub(crate) train: TrainConfig,
    pub(crate) plan: PlanConfig,
    pub(crate) checkpoint: CheckpointConfig,
}

impl Config {
    /// Reads a config file, then applies each `KEY=VALUE` of `overrides` in turn.
    /// Gives a notice too, if the file's encoding is a guess.
    pub(crate) fn load_with_notice(path: &Path, overrides: &[String]) -> Result<(Self, Option<String>)> {
        let (settings, notice) = Settings::from_file(path)?;
        Ok((Self::read(&settings.overridden(overrides)?)?, notice))
    }

    #[cfg(test)]
    pub(crate) fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::load_with_notice(path, overrides).map(|(config, _)| config)
    }

    /// Applies each `KEY=VALUE` of `overrides` to a config that was loaded earlier.
    pub(crate) fn with_overrides(self, overrides: &[String]) -> Result<Self> {
        let saved = serde_json::to_value(self).map_err(|cause| Error::Input(cause.to_string()))?;
        Self::read(&Settings::from_saved(saved)?.overridden(overrides)?)
    }

    fn read(settings: &Settings) -> Result<Self> {
        let model = ModelConfig::read(settings)?;
        Ok(Self {
            seed: settings.get("seed", value::whole(0..=i64::MAX as u64))?.unwrap_or(0),
            data: DataConfig::read(settings, model.kind)?,
            model,
            optimizer: OptimizerConfig::read(settings)?,
            train: TrainConfig::read(settings)?,
            plan: PlanConfig::read(settings)?,
            checkpoint: CheckpointConfig::read(settings)?,
        })
    }
}

impl TryFrom<serde_json::Value> for Config {
    type Error = Error;

    fn try_from(saved: serde_json::Value) -> Result<Self> {
        Self::read(&Settings::from_saved(saved)?)
    }
}
