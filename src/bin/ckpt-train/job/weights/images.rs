//! How a ResNet's starting weights want their images: as timm's `config.json` says, or as their own run had them.

use std::path::{Path, PathBuf};

use ckpt_train::checkpoint::{Checkpoint, MODEL};
use ckpt_train::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::config::{Architecture, Config, DataKind, Example, Preprocessing, read_json};
use crate::data::Task;
use crate::hub;

/// With the height and the width of the input.
type Asked = Option<(Preprocessing, [usize; 2])>;

/// Fills in the keys for images that `config` leaves out.
pub(super) fn follow_images(config: &mut Config) -> Result<()> {
    if config.model.kind.example != Example::Image {
        return Ok(());
    }
    let asked = asked(config)?;
    config.data.settle_preprocessing(asked.map(|asked| asked.0));
    if config.data.kind != DataKind::Tensors {
        config.data.image_size = config.data.image_size.or(asked.map(|asked| asked.1));
    }
    Ok(())
}

/// Gives a saved run that is told to crop, and not how, the crop of the weights that it started from.
pub(crate) fn follow_crop(config: &mut Config) -> Result<()> {
    if config.model.kind.pretrained.is_none() && config.data.crop_fraction.is_none() {
        let asked = asked(config)?;
        config.data.settle_preprocessing(asked.map(|asked| asked.0));
    }
    Ok(())
}

fn asked(config: &Config) -> Result<Asked> {
    let Some(weights) = &config.model.weights else { return Ok(None) };
    let path = Path::new(weights);
    let folder = if path.ends_with(MODEL) { path.with_file_name("") } else { path.into() };
    if let Ok(checkpoint) = Checkpoint::find(&folder, &[], drop) {
        return of_run(&checkpoint, config);
    }
    let unless_stated = |cause: Error| match config.data.states_preprocessing() {
        true => Ok(None),
        false => Err(Error::Input(format!(
            "{cause}\nthe weights' config.json says how to prepare their images; to do without it, set data.resize, \
             data.mean and data.std"
        ))),
    };
    let read = |path: PathBuf| Ok((read_json(&path).map_err(|cause| Error::in_file(&path, cause))?, path));
    let (json, path) = match hub::optional_description(weights).and_then(|path| path.map(read).transpose()) {
        Ok(Some(found)) => found,
        Ok(None) => return Ok(None),
        Err(cause) => return unless_stated(cause),
    };
    check_plain_resnet(Architecture(&json)).map_err(|cause| Error::in_file(&path, cause))?;
    Preprocessing::from_timm(Architecture(&json)).or_else(|cause| unless_stated(Error::in_file(&path, cause)))
}

/// Some of timm's variants, such as `resnetblur50`, compute something else with the very same tensors.
fn check_plain_resnet(keys: Architecture) -> Result<(), String> {
    if keys.find("pretrained_cfg").or(keys.find("crop_pct")).is_none() {
        return Ok(());
    }
    // Older names say where the weights came from, as in `tv_resnet34` and `gluon_resnet50_v1b`.
    let is_plain = |name: &str| {
        let name = name.split('.').next().unwrap_or_default().trim_end_matches("_v1b");
        matches!(name.rsplit('_').next(), Some("resnet18" | "resnet34" | "resnet50"))
    };
    keys.only("architecture", "resnet18, resnet34 or resnet50", |value| {
        value.as_str().is_some_and(is_plain)
    })?;
    keys.only_value("global_pool", "avg")?;
    let arguments = keys.find("model_args").and_then(Value::as_object);
    // These change only the head's size, or how it was trained.
    let is_harmless =
        |key: &&String| *key == "num_classes" || key.starts_with("drop_") || key.starts_with("zero_init");
    match arguments.and_then(|all| all.keys().find(|key| !is_harmless(key))) {
        Some(key) => Architecture(&keys.0["model_args"]).only(key, "absent from `model_args`", |_| false),
        None => Ok(()),
    }
}

/// `None` for a checkpoint that the library saved, or one of another kind of model.
fn of_run(checkpoint: &Checkpoint, config: &Config) -> Result<Asked> {
    #[derive(Deserialize)]
    struct State {
        config: Option<Value>,
        task: Option<Task>,
    }
    let State { config: Some(saved), task: Some(Task::Images { height, width, .. }) } = checkpoint.state()?
    else {
        return Ok(None);
    };
    let kind = config.model.kind;
    if saved["model"]["kind"] != kind.name {
        return Ok(None);
    }
    Ok(Some((Config::from_saved(saved, &[kind])?.data.preprocessing(None), [height, width])))
}
