//! Transformers' `config.json`, to the sizes of a Llama or a Qwen2.

use std::f64::consts::TAU;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::limits;
use crate::models::llama::{Biases, Llama};
use crate::text::excerpt;

/// A value, or what is wrong with the file.
type Parsed<T> = Result<T, String>;

/// One JSON object. A null counts as absent.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Value);

impl<'a> Keys<'a> {
    fn find(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn get<T>(
        self,
        key: &str,
        default: Option<T>,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Parsed<T> {
        let Some(value) = self.find(key) else { return default.ok_or_else(|| format!("`{key}` is missing")) };
        read(value)
            .ok_or_else(|| format!("`{key}` must be {expected}; found {}", excerpt(&value.to_string())))
    }

    fn size(self, key: &str, default: Option<usize>, range: RangeInclusive<usize>) -> Parsed<usize> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(key, default, &expected, |value| {
            value.as_u64()?.try_into().ok().filter(|size| range.contains(size))
        })
    }

    fn positive(self, key: &str, default: Option<f64>) -> Parsed<f64> {
        self.get(key, default, "a number above 0", |value| {
            value.as_f64().filter(|&x| x > 0.0 && (x as f32).is_normal())
        })
    }

    fn flag(self, key: &str) -> Parsed<bool> {
        self.get(key, Some(false), "true or false", Value::as_bool)
    }

    /// Fails if `key` is set to anything that is not `supported`, which `expected` puts in words.
    fn only(self, key: &str, expected: &str, supported: impl Fn(&Value) -> bool) -> Parsed<()> {
        self.get(key, Some(()), &format!("{expected}, as nothing else is supported"), |value| {
            supported(value).then_some(())
        })
    }
}

pub(super) fn read(json: &Value) -> Parsed<Llama> {
    let keys = Keys(json);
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
        padding: ids(json, "pad_token_id").first().copied().filter(|&id| (id as usize) < vocab),
        deviation: keys.positive("initializer_range", Some(0.02))? as f32,
    })
}

/// The token ids under `key`, which holds one, a list or none.
pub(super) fn ids(json: &Value, key: &str) -> Vec<u32> {
    let values = json[key].as_array().map_or(std::slice::from_ref(&json[key]), Vec::as_slice);
    values.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// Transformers 5 writes `rope_parameters`; earlier ones write `rope_theta` and `rope_scaling`.
fn frequencies(keys: Keys, head_width: usize) -> Parsed<Vec<f32>> {
    let rope = Keys(keys.find("rope_scaling").or(keys.find("rope_parameters")).unwrap_or(&Value::Null));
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
