//! Tells the kind of data from the file, for a config that does not name it.

use std::path::Path;

use ckpt_train::Result;

use super::files::input::Input;
use super::samples;
use crate::config::{DataKind, Example, KindSpec};

/// How much of a file is searched for [`CHAT_KEYS`].
const HEAD_BYTES: u64 = 64 << 10;

/// A row of JSON with one of these is a conversation, even if it has a `text` too.
const CHAT_KEYS: [&str; 5] = ["messages", "conversations", "completion", "instruction", "response"];

/// The kind of data that `train` holds, among those that `model` takes.
pub(crate) fn recognise(train: &str, model: KindSpec) -> Result<DataKind> {
    let sample = train.strip_prefix("sample:").and_then(samples::kind_of);
    let input = Input::at(train);
    let is_folder = Path::new(train).is_dir();
    Ok(match (sample, model.example) {
        (Some(kind), _) if model.data_kinds.contains(&kind) => kind,
        _ if input.is_named(&[".safetensors"]) => DataKind::Tensors,
        (_, Example::Image) if is_folder => DataKind::Images,
        (_, Example::Image) => DataKind::Idx,
        (_, Example::Pair) => DataKind::Pairs,
        (_, Example::Labelled) => DataKind::Labelled,
        _ if train.starts_with("sample:") || is_folder => DataKind::Text,
        _ if model.data_kinds.contains(&DataKind::Chat) && holds_conversations(&input)? => DataKind::Chat,
        _ => DataKind::Text,
    })
}

fn holds_conversations(input: &Input) -> Result<bool> {
    let bytes = input.head(HEAD_BYTES)?;
    let head = encoding_rs::UTF_8.decode(&bytes).0;
    // A quote inside a text is escaped, so only a key or a whole value can match.
    let has_key =
        |key: &&str| head.split(&format!("\"{key}\"")).skip(1).any(|rest| rest.trim_start().starts_with(':'));
    Ok(head.trim_start().starts_with(['{', '[']) && CHAT_KEYS.iter().any(has_key))
}
