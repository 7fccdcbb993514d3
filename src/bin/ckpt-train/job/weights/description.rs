//! What the files beside the starting weights say, before any data is read.

use std::path::Path;

use ckpt_train::Result;
use ckpt_train::checkpoint::Checkpoint;

use super::base::follow_adapter;
use super::images::follow_images;
use crate::config::{Companions, Config};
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
