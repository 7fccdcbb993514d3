//! A config's LoRA, quantisation and offloading, in the library's terms.

use std::path::PathBuf;

use candle_core::Device;
use ckpt_train::checkpoint::{ADAPTER_CONFIG, Checkpoint};
use ckpt_train::weights::Weights;
use ckpt_train::{Error, Lora, PredictorBuilder, Result};

use crate::config::{Config, read_json};
use crate::terminal::output::notices;
use crate::{hub, tasks};

/// The config's LoRA, without its starting adapter.
pub(super) fn lora(config: &Config) -> Option<Lora> {
    let given = &config.lora;
    let mut lora = Lora::new().rank(given.rank?).alpha(given.alpha?);
    if let Some(rate) = given.dropout {
        lora = lora.dropout(rate);
    }
    for target in given.targets.iter().flatten() {
        lora = lora.target(target);
    }
    let kind = tasks::of(config);
    // A classifier trains whole, unless the user asks for an adapter on it.
    if let Some(classifier) = kind.weights().conventions.classifier.filter(|layer| !lora.adapts(layer)) {
        lora = lora.train(classifier);
    }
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
            let cause = format!("{key} has no effect, as this adapter's is {own}; remove it");
            return Err(Error::in_file(&file, cause));
        }
    }
    lora.rank = own["r"].as_u64().map(|rank| rank as usize).or(lora.rank);
    lora.alpha = own["lora_alpha"].as_f64().or(lora.alpha);
    Ok(())
}

/// Gives a predictor the config's budget, and has it hold its weights as the run did.
pub(crate) fn configure(builder: PredictorBuilder, config: &Config, device: &Device) -> PredictorBuilder {
    let Config { model, plan, .. } = config;
    let mut builder = builder
        .device(device)
        .budget(plan.budget())
        .mode(plan.mode)
        .offload(plan.offload)
        .quantize(model.quantize)
        .notices(notices());
    if let Some(folder) = &plan.offload_dir {
        builder = builder.offload_dir(folder);
    }
    for prefix in &model.freeze {
        builder = builder.freeze(prefix);
    }
    builder
}

/// Gives a predictor the weights of `checkpoint`, which has this `config`. An adapter comes with its frozen weights.
pub(crate) fn with_checkpoint(
    builder: PredictorBuilder,
    checkpoint: &Checkpoint,
    config: &Config,
) -> Result<PredictorBuilder> {
    let builder = builder.found_checkpoint(checkpoint);
    if !checkpoint.is_adapter() && config.lora.is_on() {
        let cause = "this checkpoint holds a whole model, so [lora] does not apply";
        return Err(Error::in_file(checkpoint.path(), cause));
    }
    let Some(name) = config.model.weights.as_ref().filter(|_| checkpoint.is_adapter()) else {
        return Ok(builder);
    };
    let base = Weights::open(hub::local(name)?).map_err(|cause| {
        Error::Input(format!(
            "{cause}\nthis checkpoint is a LoRA adapter, and needs the weights that it was trained on; \
             if they have moved, pass --set model.weights=PATH"
        ))
    })?;
    Ok(builder.weights(base.named(name).conventions(tasks::of(config).weights().conventions)))
}
