//! What the files beside the starting weights say, before any data is read.

use std::path::Path;

use ckpt_train::Result;
use ckpt_train::checkpoint::Checkpoint;
use ckpt_train::weights::FrozenWeights;
use serde::Deserialize;
use serde_json::Value;

use super::images::follow_images;
use crate::config::{Companions, Config, ModelConfig};
use crate::hub;

/// Fetches the files that describe a Transformers model, and tells `config` where they lie. For any other model, fills in
/// how its weights want their images.
pub(crate) fn consult(config: &mut Config) -> Result<()> {
    let model = &mut config.model;
    // A fault in the adapter is reported where it is loaded.
    let adapter =
        config.lora.weights.as_ref().and_then(|name| Checkpoint::find(name.as_ref(), &[], drop).ok());
    if let Some(adapter) = adapter {
        follow_adapter(model, &adapter)?;
    }
    if model.kind.pretrained.is_none() {
        return follow_images(config);
    }
    if let (Some(weights), None) = (&model.weights, &model.config) {
        model.config = hub::architecture(weights, Companions::of(model.kind.example))?;
    }
    Ok(())
}

/// As [`consult`], for a run that resumes: it goes by what it was `saved` with, whatever the weights' files say now.
pub(crate) fn consult_again(config: &mut Config, saved: &Config) -> Result<()> {
    let model = &mut config.model;
    if model.kind.pretrained.is_none() {
        return Ok(());
    }
    let is_on_hub = model.weights.as_ref().is_some_and(|name| name.starts_with("hf:"));
    if is_on_hub && model.weights == saved.model.weights && model.config.is_none() {
        // It lies in the snapshot of the commit that the run started from.
        model.config = saved.model.config.clone().filter(|path| Path::new(path).is_file());
    }
    consult(config)
}

#[derive(Deserialize)]
struct State {
    frozen_weights: Option<FrozenWeights>,
    /// The library saves none.
    #[serde(default)]
    config: Value,
}

/// Leads an adapter back to the very weights that it was trained on, although their name may now mean others:
/// narrows `model.weights` from a run to its step, or from the Hub's name to its commit.
pub(crate) fn follow_adapter(model: &mut ModelConfig, checkpoint: &Checkpoint) -> Result<()> {
    let State { frozen_weights, config } = checkpoint.state()?;
    let (Some(frozen), Some(named)) = (frozen_weights, &model.weights) else { return Ok(()) };
    if let Some(step) = frozen.step_in(Path::new(named)) {
        model.weights = Some(step.to_string_lossy().into());
    } else if config["model"]["weights"] == **named {
        // The name may still do for weights that have left their place, as when a link was pointed after them.
        let is_there = |source: &String| source.starts_with("hf:") || Path::new(source).exists();
        model.weights = frozen.source.filter(is_there).or(model.weights.take());
    }
    Ok(())
}
