//! A decoder's sizes and the names of its tensors, as llama.cpp has them.

use ckpt_train::models::llama::Variant;
use ckpt_train::{Error, Result};

use super::metadata::Metadata;
use crate::config::{Pretrained, Rope};

/// Transformers' name for each layer or norm, and llama.cpp's.
const NAMES: [(&str, &str); 17] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("gemma.post_attention_layernorm", "post_attention_norm"),
];

pub(super) struct Architecture<'a> {
    /// llama.cpp's.
    pub name: &'static str,
    pub network: &'a Variant,
    /// What each of the rotary embedding's frequencies is divided by, if they are not all slowed alike.
    pub rope_divisors: Option<Vec<f32>>,
}

impl<'a> Architecture<'a> {
    /// Adds its sizes to `metadata`. It refuses a model that llama.cpp would compute otherwise.
    pub(super) fn describe(
        metadata: &mut Metadata,
        pretrained: &Pretrained,
        network: &'a Variant,
    ) -> Result<Self> {
        let keys = pretrained.architecture();
        let fault = |cause: String| Error::in_file(&pretrained.path, cause);
        let name = match keys.0["model_type"].as_str() {
            Some("qwen2") => "qwen2",
            Some("qwen3") => "qwen3",
            Some("gemma3_text") => "gemma3",
            _ => "llama",
        };
        let rope = Rope::read(keys).map_err(fault)?;
        let local = network.gemma.then(|| Rope::read_local(keys)).transpose().map_err(fault)?;
        if let Some(feature) = unsupported(name, network, rope, local) {
            return Err(fault(format!("llama.cpp's {name} has no {feature}; export a folder instead")));
        }

        let head_width = 2 * network.llama.frequencies.len();
        let mut context = keys.0["max_position_embeddings"].as_u64().map_or(2048, |count| count as usize);
        let key = |part: &str| format!("{name}.{part}");
        metadata.text("general.architecture", name);
        match &network.sliding {
            Some(sliding) if network.gemma => metadata.size(&key("attention.sliding_window"), sliding.window),
            // llama.cpp has no sliding window for the others, and within the window none is needed.
            Some(sliding) => context = context.min(sliding.window),
            None => {}
        }
        let sizes = [
            ("vocab_size", network.llama.vocab),
            ("context_length", context),
            ("embedding_length", network.llama.hidden),
            ("feed_forward_length", network.llama.intermediate),
            ("block_count", network.llama.layers),
            ("attention.head_count", network.llama.heads),
            ("attention.head_count_kv", network.llama.key_heads),
            ("attention.key_length", head_width),
            ("attention.value_length", head_width),
            ("rope.dimension_count", head_width),
        ];
        sizes.into_iter().for_each(|(part, size)| metadata.size(&key(part), size));
        metadata.float(&key("attention.layer_norm_rms_epsilon"), network.llama.epsilon);
        metadata.float(&key("rope.freq_base"), rope.theta as f32);
        local.into_iter().for_each(|local| metadata.float(&key("rope.freq_base_swa"), local.theta as f32));
        if rope.band.is_none() && rope.factor != 1.0 {
            metadata.text(&key("rope.scaling.type"), "linear");
            metadata.float(&key("rope.scaling.factor"), rope.factor as f32);
        }
        let rope_divisors = rope.band.map(|_| {
            let plain = Rope { factor: 1.0, ..rope }.frequencies(head_width);
            plain.iter().zip(&network.llama.frequencies).map(|(plain, slowed)| plain / slowed).collect()
        });
        Ok(Self { name, network, rope_divisors })
    }

    /// llama.cpp's name for the parameter called `own`.
    pub(super) fn tensor_name(&self, own: &str) -> Option<String> {
        let (layer, kind) = own.rsplit_once('.')?;
        let numbered = layer.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
        let part = numbered.map_or(layer, |(_, part)| part);
        let find = |part: &str| NAMES.iter().find(|names| names.0 == part).map(|names| names.1);
        let theirs = find(&format!("gemma.{part}")).filter(|_| self.network.gemma).or(find(part))?;
        Some(match numbered {
            Some((number, _)) => format!("blk.{number}.{theirs}.{kind}"),
            None => format!("{theirs}.{kind}"),
        })
    }
}

fn unsupported(name: &str, network: &Variant, rope: Rope, local: Option<Rope>) -> Option<&'static str> {
    const GEMMA_PERIOD: usize = 6;
    /// Of Gemma 3 27B, which llama.cpp tells by them.
    const LARGEST_GEMMA_LAYERS: usize = 62;
    if name != "llama" && rope.band.is_some() {
        return Some("rotary embedding of the type `llama3`");
    }
    if matches!(name, "qwen3" | "gemma3") && network.llama.biases.heads {
        return Some("biases in its attention");
    }
    if !network.gemma {
        return None;
    }
    let usual = (1..=network.llama.layers).map(|number| number % GEMMA_PERIOD != 0);
    if !network.sliding.as_ref().is_some_and(|sliding| usual.eq(sliding.layers.iter().copied())) {
        return Some("other pattern than five sliding layers and a full one");
    }
    let divisor = match network.llama.layers {
        LARGEST_GEMMA_LAYERS => network.llama.hidden / network.llama.heads,
        _ => 2 * network.llama.frequencies.len(),
    };
    if network.score_scale.is_some_and(|scale| (scale * (divisor as f32).sqrt() - 1.0).abs() > 1e-5) {
        return Some("`query_pre_attn_scalar` of this size");
    }
    local.filter(|local| local.factor != 1.0).map(|_| "scaled rotation in its sliding layers")
}
