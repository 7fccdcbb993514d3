//! A config's LoRA, quantisation and offloading, in the library's terms.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use super::output::note;
use super::{hub, tasks};
use crate::autograd::lora::ends_in;
use crate::checkpoint::{ADAPTER_CONFIG, AdapterFile, Checkpoint, Source, Weights};
use crate::config::{Config, read_json};
use crate::train::{ForwardPass, Inference, Leave, Limits, Loading, Tuning};
use crate::{Error, Lora, Mode, Parameters, Result};

/// The config's LoRA, without its starting adapter.
pub(super) fn lora(config: &Config) -> Option<Lora> {
    let given = &config.lora;
    let mut lora = Lora::new().rank(given.rank?).alpha(given.alpha?);
    lora = given.dropout.into_iter().fold(lora, Lora::dropout);
    lora = given.targets.iter().flatten().fold(lora, Lora::target);
    let kind = tasks::of(config);
    // A classifier trains whole, unless the user asks for an adapter on it.
    let is_adapted = |layer: &&str| given.targets.iter().flatten().any(|target| ends_in(layer, target));
    lora = kind
        .weights()
        .conventions
        .classifier
        .filter(|layer| !is_adapted(layer))
        .into_iter()
        .fold(lora, Lora::train);
    Some(kind.lora(lora))
}

/// Where the adapter that a run starts from lies, after downloading it if need be.
pub(super) fn starting_adapter(config: &Config) -> Result<Option<PathBuf>> {
    config.lora.weights.as_deref().map(hub::adapter).transpose()
}

/// Gives a new run the rank and the alpha of the adapter that it starts from, and refuses others.
pub(super) fn follow_starting_adapter(config: &mut Config) -> Result<()> {
    let Some(path) = starting_adapter(config)? else { return Ok(()) };
    let saved = Checkpoint::find(&path, &[], drop).ok();
    let folder = saved.as_ref().map_or(&*path, Checkpoint::path);
    let file =
        if folder.is_dir() { folder.join(ADAPTER_CONFIG) } else { folder.with_file_name(ADAPTER_CONFIG) };
    // A fault in the file is reported where the adapter is loaded.
    let Ok(own) = read_json(&file) else { return Ok(()) };
    let lora = &mut config.lora;
    for (key, given, own) in [
        ("lora.rank", lora.rank.map(|rank| rank as f64), &own["r"]),
        ("lora.alpha", lora.alpha, &own["lora_alpha"]),
    ] {
        if !config.unset.has(key) && own.as_f64().is_some_and(|own| Some(own) != given) {
            return Err(Error::in_file(
                &file,
                format!("{key} has no effect, as this adapter's is {own}; remove it"),
            ));
        }
    }
    lora.rank = own["r"].as_u64().map(|rank| rank as usize).or(lora.rank);
    lora.alpha = own["lora_alpha"].as_f64().or(lora.alpha);
    Ok(())
}

pub(super) fn tuning(config: &Config) -> Tuning {
    Tuning { freeze: config.model.freeze.clone(), lora: lora(config), quantize: config.model.quantize }
}

/// What a prediction may offload.
pub(super) fn leave(config: &Config) -> Leave {
    let allowed = config.plan.offload && !matches!(config.plan.mode, Mode::Baseline | Mode::Amp);
    Leave { allowed, folder: config.plan.offload_dir.clone(), host: None }
}

/// The weights of `checkpoint`, which has this `config`, for `passes`. An adapter comes with its frozen weights.
pub(super) fn load(
    checkpoint: &Checkpoint,
    config: &Config,
    passes: Vec<ForwardPass>,
    limits: &Limits,
) -> Result<Inference> {
    if !checkpoint.is_adapter() {
        if config.lora.is_on() {
            return Err(Error::in_file(
                checkpoint.path(),
                "this checkpoint holds a whole model, so [lora] does not apply",
            ));
        }
        let fit = |parameters: &Parameters, _: &[&str]| {
            Weights::exact(&checkpoint.weights_path(), parameters).map(Some)
        };
        return Inference::load(Loading::new(tuning(config), &fit), passes, limits);
    }
    let fit = |parameters: &Parameters, supplied: &[&str]| {
        let Some(name) = &config.model.weights else { return Ok(None) };
        let source = Source::open(&hub::local(name)?).map_err(|cause| {
            Error::Input(format!(
                "{cause}\nthis checkpoint is a LoRA adapter, and needs the weights that it was trained on; \
                 if they have moved, pass --set model.weights=PATH"
            ))
        })?;
        let conventions = tasks::of(config).weights().conventions;
        Weights::fit_except(Arc::new(source), parameters, &conventions, Vec::new(), supplied).map(Some)
    };
    let mut loading = Loading::new(tuning(config), &fit);
    loading.initial.adapter = Some(Rc::new(AdapterFile::of(checkpoint)?));
    loading.initial.base_name.clone_from(&config.model.weights);
    loading.initial.is_strict = true;
    loading.seed = config.seed;
    let inference = Inference::load(loading, passes, limits)?;
    inference.notices.iter().for_each(|notice| note(format_args!("note: {notice}")));
    Ok(inference)
}
