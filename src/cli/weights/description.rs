//! What the files beside the starting weights say, before any data is read.

use std::path::PathBuf;

use super::base::follow_adapter;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::cli::hub;
use crate::cli::output::note;
use crate::config::{Architecture, Companions, Config, DataKind, Example, Preprocessing, Resize, read_json};
use crate::error::shown;

/// Fetches the files that describe a Transformers model, and tells `config` where they lie. Other weights may say how
/// they were cropped: a run that crops follows that, and any other hears of it.
pub(in crate::cli) fn consult(config: &mut Config) -> Result<()> {
    let model = &mut config.model;
    // A fault in the adapter is reported where it is loaded.
    let adapter =
        config.lora.weights.as_ref().and_then(|name| Checkpoint::find(name.as_ref(), &[], drop).ok());
    if let Some(adapter) = adapter {
        follow_adapter(model, &adapter)?;
    }
    let Some(weights) = &model.weights else { return Ok(()) };
    if model.kind.pretrained.is_none() {
        follow_crop(config);
        if config.data.kind == DataKind::Images {
            suggest_preprocessing(config);
        }
    } else if model.config().is_none() {
        let fetched = hub::architecture(weights, Companions::of(model.kind.example))?;
        model.set_config(fetched);
    }
    Ok(())
}

/// What timm's `config.json` beside the weights asks for, and its path.
fn asked_by_timm(config: &Config) -> Result<Option<(PathBuf, Preprocessing)>, String> {
    let weights = config.model.weights.as_deref().filter(|_| config.model.kind.example == Example::Image);
    let path = weights.map_or(Ok(None), hub::optional_description).map_err(|cause| cause.to_string())?;
    let Some(path) = path else { return Ok(None) };
    let json = read_json(&path).map_err(|cause| cause.to_string());
    let asked = json.and_then(|json| Preprocessing::from_timm(Architecture(&json)));
    Ok(asked.map_err(|cause| format!("{}: {cause}", shown(&path)))?.map(|asked| (path, asked)))
}

/// Gives a config that crops, and does not say how, the weights' own crop.
pub(in crate::cli) fn follow_crop(config: &mut Config) {
    let data = &config.data;
    if data.resize != Some(Resize::Crop) || (data.crop_fraction.is_some() && data.interpolation.is_some()) {
        return;
    }
    match asked_by_timm(config) {
        Ok(Some((_, asked))) => {
            let framing = config.data.preprocessing(Some(asked)).framing;
            config.data.crop_fraction = framing.crop;
            config.data.interpolation = Some(framing.interpolation);
        }
        Ok(None) => {}
        Err(cause) => note(format_args!(
            "note: the weights' own crop is not known, so data.crop_fraction and data.interpolation stand: {cause}"
        )),
    }
}

/// Says where the way in which `config` prepares image files is not the one that its weights ask for.
pub(in crate::cli) fn suggest_preprocessing(config: &Config) {
    // It is only advice, so a file that cannot be had or read gives none.
    let Ok(Some((path, asked))) = asked_by_timm(config) else { return };
    let used = config.data.preprocessing(None);
    let path = shown(&path);
    if used.framing.crop.is_none() {
        note(format_args!(
            "note: {path}: these weights expect the centre of an image, in its own proportions, but the images are \
             stretched; to give them that, set data.resize = \"crop\""
        ));
    }
    if [used.mean, used.std] != [asked.mean, asked.std] {
        note(format_args!(
            "note: {path}: these weights expect data.mean = {:?} and data.std = {:?}",
            asked.mean, asked.std
        ));
    }
}
