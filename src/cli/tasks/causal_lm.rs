//! `causal-lm`: a Llama or a Qwen2, as a Transformers `config.json` describes it.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Tensor};
use serde_json::Value;

use super::batches;
use super::kind::{Accuracy, Kind, Setup, Shapes, UnusedFlags};
use crate::checkpoint::Conventions;
use crate::cli::prediction::{Inputs, LanguageModel, Request, generate};
use crate::cli::weights::{Axis, Layout, Side};
use crate::config::{
    Architecture, DataKind, Example, KindSpec, ModelKey, Pretrained, PretrainedSpec, limits,
};
use crate::data::{Data, HostBatch};
use crate::models::llama::{Biases, Llama};
use crate::train::{ForwardPass, Inference};
use crate::{Batch, Error, Lora, Model, Result};

const EMBEDDING_WEIGHT: &str = "model.embed_tokens.weight";
const OUTPUT_WEIGHT: &str = "lm_head.weight";

/// How Transformers' files vary. A model saved without its head has no `model.`, a tied output layer may be
/// stored under either name or both, and older files hold the rotary embedding's tables.
const CONVENTIONS: Conventions = Conventions {
    classifier: None,
    optional_layers: &[],
    optional_prefixes: &["model."],
    alias: Some([EMBEDDING_WEIGHT, OUTPUT_WEIGHT]),
    derived: &["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"],
    if_missing: Some([
        OUTPUT_WEIGHT,
        "config.json says that the output layer has weights of its own. If it shares the embedding's, set \
         `tie_word_embeddings` to true there; if not, these weights were saved without their output layer",
    ]),
};

const AXES: &[Axis] =
    &[Axis { things: "tokens", side: Side::Target, parameters: &[EMBEDDING_WEIGHT, OUTPUT_WEIGHT] }];

pub(super) struct CausalLmKind;

impl Kind for CausalLmKind {
    fn spec(&self) -> KindSpec {
        KindSpec {
            name: "causal-lm",
            keys: &[ModelKey::CONFIG],
            data_kinds: &[DataKind::Text, DataKind::Tensors, DataKind::Synthetic],
            example: Example::Text,
            has_batch_norm: false,
            carries_state: false,
            pretrained: Some(PretrainedSpec {
                check: |architecture| read_sizes(architecture).map(drop),
                model_types: &[],
                sample_name: "sample:tiny-llama",
                sample_json: include_str!("templates/tiny-llama.json"),
                sample_companions: &[],
            }),
        }
    }

    fn template(&self) -> String {
        include_str!("templates/causal-lm.toml").into()
    }

    fn model(&self, Setup { data, untied, .. }: Setup) -> Result<Model> {
        let mut network = network(data.pretrained())?;
        network.tied &= !untied;
        network.model()
    }

    fn inputs(&self, Setup { data, rows, .. }: Setup) -> Shapes {
        let [length, _] = data.task().extents();
        vec![(DType::U32, vec![rows, length]); 2]
    }

    fn batch(&self, host: HostBatch) -> Result<Batch> {
        batches::text(host, Ok)
    }

    fn weights(&self) -> Layout {
        Layout { conventions: CONVENTIONS, axes: AXES }
    }

    fn accuracy(&self) -> Accuracy {
        Accuracy::PER_TOKEN
    }

    fn lora(&self, lora: Lora) -> Lora {
        lora.task_type("CAUSAL_LM")
    }

    fn recomputed_in(&self, block: &str, _least: bool) -> Option<&'static str> {
        match block.rsplit('.').next() {
            Some("mlp") => Some("norm and gate recomputed"),
            Some("self_attn") => Some("norm recomputed"),
            _ => None,
        }
    }

    fn tied_output(&self, data: &Data) -> Option<&'static str> {
        network(data.pretrained()).is_ok_and(|network| network.tied).then_some(OUTPUT_WEIGHT)
    }

    fn architecture_changes(&self, setup: Setup) -> Vec<(&'static str, Value)> {
        if setup.untied { vec![("tie_word_embeddings", false.into())] } else { Vec::new() }
    }

    fn unused_flags(&self) -> UnusedFlags {
        UnusedFlags::OF_LANGUAGE_MODEL
    }

    fn predict(&self, request: &Request, inputs: Inputs) -> Result<()> {
        let pretrained = request.pretrained.as_ref();
        let passes = passes(&network(pretrained)?, request.config.data.max_length, request.length)?;
        let model = LanguageModel { next: &next, is_recurrent: false, default_temperature: 0.0 };
        generate(request, inputs, passes, model)
    }
}

/// What [`next`] runs, for a prompt of up to `prompt` ids and `more` after it.
fn passes(network: &Llama, prompt: usize, more: usize) -> Result<Vec<ForwardPass>> {
    let memory = (DType::F32, vec![1, prompt.saturating_add(more), network.key_width()]);
    let mut later = vec![(DType::U32, vec![1, 1])];
    later.resize(1 + 2 * network.layers, memory);
    Ok(vec![
        ForwardPass::new(network.predictor(false)?, Batch::shaped(&[(DType::U32, vec![1, prompt])])?),
        ForwardPass::new(network.predictor(true)?, Batch::shaped(&later)?),
    ])
}

/// The logits after `ids`: a whole prompt while `memory` is empty, and then one id at a time.
fn next(inference: &Inference, ids: &[u32], memory: &mut Vec<Tensor>) -> Result<Tensor> {
    let pass = usize::from(!memory.is_empty());
    let ids = Tensor::from_slice(ids, (1, ids.len()), &Device::Cpu)?;
    *memory = inference.run(pass, &Batch::new([ids].into_iter().chain(memory.drain(..))))?.0;
    Ok(memory.remove(memory.len() - 1))
}

fn network(pretrained: Option<&Pretrained>) -> Result<Llama> {
    let pretrained = pretrained.ok_or_else(|| Error::Model("causal-lm has no config.json".into()))?;
    read_sizes(pretrained.architecture()).map_err(|cause| Error::in_file(&pretrained.path, cause))
}

/// The sizes in a `config.json`, or what is wrong with it.
fn read_sizes(keys: Architecture) -> Result<Llama, String> {
    let family = |value: &Value| (value == "llama" || value == "qwen2").then(|| value == "qwen2");
    let qwen =
        keys.get("model_type", None, r#""llama" or "qwen2", as no other architecture is built in"#, family)?;
    keys.only("hidden_act", r#""silu""#, |value| value == "silu" || value == "swish")?;
    keys.only("attention_dropout", "0", |value| value.as_f64() == Some(0.0))?;
    keys.only("use_sliding_window", "false", |value| value == false)?;
    keys.only("layer_types", r#"all "full_attention""#, |value| {
        value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "full_attention"))
    })?;
    if keys.find("quantization_config").is_some() {
        return Err("quantized weights cannot be trained; use the model that they were made from".into());
    }

    let vocab = keys.size("vocab_size", None, 1..=limits::VOCAB)?;
    let hidden = keys.size("hidden_size", None, 1..=limits::WIDTH)?;
    let heads = keys.size("num_attention_heads", None, 1..=limits::HEADS)?;
    let key_heads = keys.size("num_key_value_heads", Some(heads), 1..=heads)?;
    if !heads.is_multiple_of(key_heads) {
        return Err(format!("{heads} attention heads cannot share {key_heads} key heads evenly"));
    }
    let head_width = keys.size("head_dim", Some(hidden / heads), 2..=limits::HEAD_WIDTH)?;
    if !(2..=limits::HEAD_WIDTH).contains(&head_width) || head_width % 2 == 1 {
        return Err(format!(
            "a head's width must be even and from 2 to {}, not {head_width}",
            limits::HEAD_WIDTH
        ));
    }
    let attention_bias = !qwen && keys.flag("attention_bias")?;
    Ok(Llama {
        vocab,
        hidden,
        intermediate: keys.size("intermediate_size", None, 1..=4 * limits::WIDTH)?,
        layers: keys.size("num_hidden_layers", None, 1..=limits::LAYERS)?,
        heads,
        key_heads,
        frequencies: frequencies(keys, head_width)?,
        epsilon: keys.positive("rms_norm_eps", Some(1e-6))? as f32,
        tied: keys.flag("tie_word_embeddings")?,
        biases: Biases {
            heads: qwen || attention_bias,
            attention_output: attention_bias,
            feed_forward: !qwen && keys.flag("mlp_bias")?,
        },
        padding: keys.ids("pad_token_id").first().copied().filter(|&id| (id as usize) < vocab),
        deviation: keys.positive("initializer_range", Some(0.02))? as f32,
    })
}

/// Transformers 5 writes `rope_parameters`; earlier ones write `rope_theta` and `rope_scaling`.
fn frequencies(keys: Architecture, head_width: usize) -> Result<Vec<f32>, String> {
    let rope =
        Architecture(keys.find("rope_scaling").or(keys.find("rope_parameters")).unwrap_or(&Value::Null));
    for keys in [keys, rope] {
        keys.only("partial_rotary_factor", "1", |value| value.as_f64() == Some(1.0))?;
    }
    let theta = rope.positive("rope_theta", Some(keys.positive("rope_theta", Some(1e4))?))?;
    let key = if rope.find("rope_type").is_some() { "rope_type" } else { "type" };
    rope.only(key, r#""default", "linear" or "llama3""#, |kind| {
        ["default", "linear", "llama3"].iter().any(|known| kind == known)
    })?;
    let kind = rope.find(key).and_then(Value::as_str).unwrap_or("default");
    let slowed = if kind == "default" { 1.0 } else { rope.positive("factor", None)?.recip() };

    // Llama 3 slows the long waves, keeps the short ones, and blends those in between.
    let mut band = None;
    if kind == "llama3" {
        let low = rope.positive("low_freq_factor", None)?;
        let high = rope.positive("high_freq_factor", None)?;
        if low >= high {
            return Err(format!(
                "`low_freq_factor` must be below `high_freq_factor`; found {low} and {high}"
            ));
        }
        band = Some((rope.positive("original_max_position_embeddings", None)?, low, high));
    }
    let frequency = |pair: usize| {
        let plain = theta.powf(-2.0 * pair as f64 / head_width as f64);
        let kept = band.map_or(0.0, |(context, low, high)| {
            ((context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0)
        });
        (plain * (kept + (1.0 - kept) * slowed)) as f32
    };
    Ok((0..head_width / 2).map(frequency).collect())
}
