//! Leads an adapter back to the very weights that it was trained on, although their name may now mean others.

use std::path::Path;

use ckpt_train::Result;
use ckpt_train::checkpoint::Checkpoint;
use ckpt_train::weights::FrozenWeights;
use serde::Deserialize;
use serde_json::Value;

use crate::config::ModelConfig;

#[derive(Deserialize)]
struct State {
    frozen_weights: Option<FrozenWeights>,
    /// The library saves none.
    #[serde(default)]
    config: Value,
}

/// If `checkpoint` is an adapter, narrows `model.weights` from a run to its step, or from the Hub's name to its commit.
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
