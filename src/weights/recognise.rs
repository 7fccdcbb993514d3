//! Tells a user what a file of tensors holds, when it is not what they took it for.

use super::entry::Entry;

/// How many names a message shows, and how many characters of each.
const SHOWN_NAMES: usize = 4;
const SHOWN_CHARACTERS: usize = 100;

pub(super) const OPTIMIZER_STATE: &str = "an optimizer's state, and not a model's weights";
const ADAPTER: &str = "a LoRA adapter, and not a whole model (merge it into its base model first)";
const QUANTIZED: &str = "quantized weights (use the model that they were made from)";

/// What a file seems to hold if any of its names has one of these parts. The first that applies counts.
const SIGNS: &[(&[&str], &str)] = &[
    (&[".lora_A", ".lora_B", ".lora_down", ".lora_embedding"], ADAPTER),
    (&[".qweight", ".absmax", ".weight_scale", "._packed_params"], QUANTIZED),
    (&["layer3.22.conv"], "a ResNet of 101 layers or more"),
    (&["layer3.5.conv3."], "a resnet50"),
    (&["layer3.5.conv2."], "a resnet34"),
    (&["layer4.1.conv2."], "a resnet18"),
    (&["resnet.embedder."], "a ResNet under Transformers' names, and not torchvision's"),
    (&["self_attn.q_norm."], "a language model of the Qwen3 or Gemma 3 kind"),
    (&["self_attn.qkv_proj."], "a language model of the Phi-3 kind"),
    (&[".experts."], "a mixture of experts"),
    (&["mlp.gate_proj."], "a language model of the Llama kind"),
    (&["attention.wq."], "a Llama under Meta's names, and not Transformers'"),
    (&["attn.c_attn."], "a GPT-2"),
    (&["gpt_neox."], "a GPT-NeoX"),
    (&["DenseReluDense."], "a T5"),
    (&["embeddings.word_embeddings."], "a text encoder of the BERT kind"),
    (&["cls_token", "class_token", "patch_embed"], "a vision transformer"),
    (&["features.0.", "features.conv0."], "a VGG, a MobileNet, an EfficientNet or their like"),
    (&["source_embedding."], "a seq2seq"),
    (&["rnn.weight_hh_l0"], "a recurrent model such as char-rnn"),
];
const MOMENTS: [&str; 6] =
    ["first_moment", "second_moment", "exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg"];

/// What `tensors` seem to be, if their names tell.
pub(super) fn guess(tensors: &[Entry]) -> Option<&'static str> {
    let is_moment = |tensor: &Entry| MOMENTS.iter().any(|moment| tensor.name.ends_with(moment));
    let is_weight = |tensor: &Entry| tensor.name.ends_with("weight");
    if tensors.iter().any(is_moment) && !tensors.iter().any(is_weight) {
        return Some(OPTIMIZER_STATE);
    }
    let occurs = |part: &&str| tensors.iter().any(|tensor| tensor.name.contains(part));
    SIGNS.iter().find(|(parts, _)| parts.iter().any(occurs)).map(|sign| sign.1)
}

/// A name from a user's file, fit to be printed.
pub(super) fn quoted(name: &str) -> String {
    format!("`{}`", name.chars().take(SHOWN_CHARACTERS).collect::<String>().escape_debug())
}

/// The first few of `names`, and how many more there are.
pub(super) fn some_of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(SHOWN_NAMES).map(quoted).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Names for a notice that must account for them all: a large family goes by its first part.
pub(super) fn by_family(names: &[&str]) -> String {
    const MOST: usize = 12;
    if names.len() <= MOST {
        return names.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ");
    }
    let families = names.chunk_by(|a, b| a.split('.').next() == b.split('.').next());
    let mut shown: Vec<String> = families.map(|family| some_of(family.iter().copied())).collect();
    if shown.len() > MOST {
        shown.truncate(MOST);
        shown.push("and others".into());
    }
    shown.join("; ")
}
