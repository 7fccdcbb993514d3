//! The `[lora]` section.

use ckpt_train::{Lora, Result};
use serde::Serialize;

use super::settings::Settings;
use super::value::{fraction, list, path_or, positive, text, whole};

/// `[lora]`. Any key turns it on, and it then has a rank and an alpha.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct LoraConfig {
    pub(crate) rank: Option<usize>,
    pub(crate) alpha: Option<f64>,
    pub(crate) dropout: Option<f64>,
    pub(crate) targets: Option<Vec<String>>,
    /// An absolute path, or `hf:owner/name`.
    pub(crate) weights: Option<String>,
}

impl LoraConfig {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let given = Self {
            rank: settings.get("lora.rank", whole(1..=1 << 16))?,
            alpha: settings.get("lora.alpha", positive)?,
            dropout: settings.get("lora.dropout", fraction)?,
            targets: settings.get("lora.targets", list(text))?,
            weights: settings.get("lora.weights", path_or("hf:"))?,
        };
        if given.targets.as_ref().is_some_and(Vec::is_empty) {
            return Err(settings.blame(
                &["lora.targets"],
                "lora.targets is empty; leave it out to adapt every linear layer",
            ));
        }
        if given == Self::default() {
            return Ok(given);
        }
        Ok(Self { rank: given.rank.or(Some(Lora::RANK)), alpha: given.alpha.or(Some(Lora::ALPHA)), ..given })
    }

    pub(crate) fn is_on(&self) -> bool {
        self.rank.is_some()
    }
}
