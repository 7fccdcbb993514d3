//! For tests: configs that are read with the command's own kinds of model.

use std::path::Path;

use ckpt_train::{Error, Result};

use super::Config;
use super::keys::Keys;
use super::settings::Settings;
use crate::tasks::specs;

pub(super) fn keys() -> impl Iterator<Item = String> {
    Keys::of(&specs()).all().into_iter()
}

impl Config {
    /// Leaves nothing to the job, and lets keys have no effect.
    pub(crate) fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::read(&Settings::from_file(path, Keys::of(&specs()))?.overridden(overrides)?, &specs())
    }

    pub(super) fn with_overrides(self, overrides: &[String]) -> Result<Self> {
        self.overridden(overrides, &specs())
    }
}

impl TryFrom<serde_json::Value> for Config {
    type Error = Error;

    fn try_from(saved: serde_json::Value) -> Result<Self> {
        Self::from_saved(saved, &specs())
    }
}
