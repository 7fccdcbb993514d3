//! The sizes of a decoder, from the `config.json` of any family that `causal-lm` takes.

use ckpt_train::models::llama::{Llama, Sliding, Variant};
use serde_json::Value;

use crate::config::{Architecture, Rope, limits};

/// A value, or what is wrong with the file.
type Parsed<T> = Result<T, String>;

pub(super) const MODEL_TYPES: &[&str] = &["llama", "qwen2", "qwen3", "mistral", "gemma3_text"];
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

/// What Transformers takes a family's absent keys to be, where that is not what it takes for a Llama's.
struct Defaults {
    key_heads: Option<usize>,
    head_width: Option<usize>,
    tied: bool,
}

impl Defaults {
    fn of(family: &str) -> Self {
        let llama = Self { key_heads: None, head_width: None, tied: false };
        match family {
            "qwen3" => Self { head_width: Some(128), ..llama },
            "mistral" => Self { key_heads: Some(8), ..llama },
            "gemma3_text" => Self { key_heads: Some(4), head_width: Some(256), tied: true },
            _ => llama,
        }
    }
}

fn family(keys: Architecture) -> Parsed<&'static str> {
    if keys.0["model_type"] == "gemma3" {
        return Err(
            "this Gemma 3 also reads images, and only its text models (`gemma3_text`) are built in".into()
        );
    }
    let expected = r#""llama" or "qwen2", or else "qwen3", "mistral" or "gemma3_text", as no other architecture is built in"#;
    keys.get("model_type", None, expected, |value| MODEL_TYPES.iter().copied().find(|known| value == known))
}

fn check_supported(keys: Architecture, family: &str) -> Parsed<()> {
    if family == "gemma3_text" {
        keys.only("hidden_activation", r#""gelu_pytorch_tanh""#, |value| value == "gelu_pytorch_tanh")?;
        keys.only("attn_logit_softcapping", "null", |_| false)?;
        keys.only("final_logit_softcapping", "null", |_| false)?;
        keys.only("use_bidirectional_attention", "false", |value| value == false)?;
    } else {
        keys.only("hidden_act", r#""silu""#, |value| value == "silu" || value == "swish")?;
    }
    if !matches!(family, "gemma3_text" | "mistral") {
        keys.only("use_sliding_window", "false", |value| value == false)?;
        keys.only("layer_types", r#"all "full_attention""#, |value| {
            value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == FULL))
        })?;
    }
    keys.only("is_causal", "true", |value| value == true)?;
    keys.only("per_layer_config", "empty", |value| {
        value.as_object().is_some_and(|layers| layers.is_empty())
    })?;
    keys.only("attention_dropout", "0", |value| value.as_f64() == Some(0.0))?;
    if keys.find("quantization_config").is_some() {
        return Err("quantized weights cannot be trained; use the model that they were made from".into());
    }
    Ok(())
}

pub(super) fn read(keys: Architecture) -> Parsed<Variant> {
    let family = family(keys)?;
    check_supported(keys, family)?;
    let defaults = Defaults::of(family);
    let is_gemma = family == "gemma3_text";

    let vocab = keys.size("vocab_size", None, 1..=limits::VOCAB)?;
    let hidden = keys.size("hidden_size", None, 1..=limits::WIDTH)?;
    let heads = keys.size("num_attention_heads", None, 1..=limits::HEADS)?;
    let key_heads = keys.size("num_key_value_heads", defaults.key_heads.or(Some(heads)), 1..=heads)?;
    if !heads.is_multiple_of(key_heads) {
        return Err(format!("{heads} attention heads cannot share {key_heads} key heads evenly"));
    }
    let head_width =
        keys.size("head_dim", defaults.head_width.or(Some(hidden / heads)), 2..=limits::HEAD_WIDTH)?;
    if !(2..=limits::HEAD_WIDTH).contains(&head_width) || head_width % 2 == 1 {
        return Err(format!(
            "a head's width must be even and from 2 to {}, not {head_width}",
            limits::HEAD_WIDTH
        ));
    }
    let layers = keys.size("num_hidden_layers", None, 1..=limits::LAYERS)?;
    let frequencies = Rope::read(keys)?.frequencies(head_width);
    let score_divisor = is_gemma.then(|| keys.positive("query_pre_attn_scalar", Some(256.0))).transpose()?;
    let attention_bias = !matches!(family, "qwen2" | "mistral") && keys.flag("attention_bias")?;
    let mut llama = Llama::new(vocab, hidden, heads, layers);
    llama.intermediate = keys.size("intermediate_size", None, 1..=4 * limits::WIDTH)?;
    llama.key_heads = key_heads;
    llama.frequencies = frequencies;
    llama.epsilon = keys.positive("rms_norm_eps", Some(1e-6))? as f32;
    llama.tied = keys.flag_or("tie_word_embeddings", defaults.tied)?;
    llama.biases.heads = family == "qwen2" || attention_bias;
    llama.biases.attention_output = attention_bias;
    llama.biases.feed_forward = family == "llama" && keys.flag("mlp_bias")?;
    llama.padding = padding(keys, is_gemma).filter(|&id| (id as usize) < vocab);
    llama.deviation = keys.positive("initializer_range", Some(0.02))? as f32;
    let mut variant = Variant::from(llama);
    variant.sliding = sliding(keys, family, layers, &variant.llama.frequencies)?;
    variant.head_norms = is_gemma || family == "qwen3";
    variant.score_scale = score_divisor.map(|divisor| divisor.sqrt().recip() as f32);
    variant.gemma = is_gemma;
    Ok(variant)
}

fn padding(keys: Architecture, is_gemma: bool) -> Option<u32> {
    let default = (is_gemma && keys.0.get("pad_token_id").is_none()).then_some(0);
    keys.ids("pad_token_id").first().copied().or(default)
}

/// `frequencies` are those of the layers that see everything.
fn sliding(keys: Architecture, family: &str, layers: usize, frequencies: &[f32]) -> Parsed<Option<Sliding>> {
    let is_gemma = family == "gemma3_text";
    // Here alone, a null is not the same as an absent key.
    if !(is_gemma || family == "mistral") || keys.0.get("sliding_window") == Some(&Value::Null) {
        return Ok(None);
    }
    let window = keys.size("sliding_window", Some(4096), 1..=u32::MAX as usize)?;
    let period = keys.size("sliding_window_pattern", Some(6), 1..=limits::LAYERS)?;
    let usual = (1..=layers).map(|number| !is_gemma || number % period != 0).collect();
    let expected = format!(r#"a list of {layers}, each "{FULL}" or "{SLIDING}""#);
    let slides = keys.get("layer_types", Some(usual), &expected, |value| {
        let kinds = value.as_array().filter(|kinds| kinds.len() == layers)?;
        kinds.iter().map(|kind| (kind == SLIDING || kind == FULL).then(|| kind == SLIDING)).collect()
    })?;
    let own = is_gemma.then(|| Rope::read_local(keys)).transpose()?;
    let frequencies = own.map_or(frequencies.to_vec(), |rope| rope.frequencies(2 * frequencies.len()));
    Ok(Some(Sliding::new(window, slides, frequencies)))
}
