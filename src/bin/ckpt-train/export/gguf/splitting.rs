//! Which of llama.cpp's tokenizers, if any, splits a text as the model's own does.
//!
//! llama.cpp does not run a tokenizer's description. It has a few built in.

use serde_json::{Value, json};
use tokenizers::Tokenizer;

/// SentencePiece's mark of a space.
pub(super) const SPACE: char = '▁';

/// llama.cpp's name for each pattern that splits a text into words.
const PATTERNS: [(&str, &str); 3] = [
    (
        "llama-bpe",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "qwen2",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "tekken",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Splitting {
    /// BPE over bytes, within the words that llama.cpp's pattern of this name finds.
    Words(&'static str),
    /// SentencePiece's BPE over the whole text.
    Pieces {
        /// Whether a space goes before the text, and after each added token. llama.cpp has one switch for both.
        adds_space: bool,
        /// Whether the model's own tokenizer joins nothing across a space.
        splits_words: bool,
    },
}

/// The steps of a normalizer or the like, which is one step, a sequence of them under `key`, or null.
fn steps<'a>(part: &'a Value, key: &str) -> &'a [Value] {
    match part[key].as_array() {
        Some(steps) => steps,
        None if part.is_null() => &[],
        None => std::slice::from_ref(part),
    }
}

impl Splitting {
    /// `ids` are what the model is given for `text`, a sample of its input. The error says what llama.cpp lacks.
    pub(super) fn of(tokenizer: &Tokenizer, text: &str, ids: &[u32]) -> Result<Self, String> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let is_met = |token: &&tokenizers::AddedToken| !token.special || text.contains(&token.content);
        if let Some(token) = added.values().filter(is_met).find(|it| it.lstrip || it.rstrip || it.single_word)
        {
            let name = crate::text::excerpt(&token.content);
            return Err(format!("llama.cpp ignores the `lstrip`, `rstrip` or `single_word` of `{name}`"));
        }
        let [normalizer, splitter] =
            [json!(tokenizer.get_normalizer()), json!(tokenizer.get_pre_tokenizer())];
        let (normalizers, splitters) = (steps(&normalizer, "normalizers"), steps(&splitter, "pretokenizers"));
        if let Some(pattern) = word_pattern(normalizers, splitters) {
            return Ok(Self::Words(pattern));
        }
        if !only_marks_spaces(normalizers, splitters) {
            return Err("llama.cpp is not known to split words as it does".into());
        }

        let spaces = |text: &str| text.matches([' ', SPACE]).count();
        let read: usize = ids.iter().filter_map(|&id| tokenizer.id_to_token(id)).map(|it| spaces(&it)).sum();
        let stretches = ids.split(|id| added.contains_key(id)).filter(|ids| !ids.is_empty()).count();
        if ![spaces(text), spaces(text) + stretches].contains(&read) {
            return Err(
                "with this chat template it adds a space in only some of the places where llama.cpp \
                        would, which are a text's start and after each special token"
                    .into(),
            );
        }
        let splits_words = splitters.iter().any(|step| step["split"] == true);
        Ok(Self::Pieces { adds_space: read > spaces(text), splits_words })
    }
}

/// llama.cpp's name for the way in which these steps split a text of bytes into words.
fn word_pattern(normalizers: &[Value], splitters: &[Value]) -> Option<&'static str> {
    let (bytes, earlier) = splitters.split_last()?;
    let keeps_text = normalizers.iter().all(|step| step["type"] == "NFC");
    if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] == true || !keeps_text {
        return None;
    }
    match (earlier, bytes["use_regex"] != false) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["individual_digits"] == true => Some("smollm"),
        // Each pattern matches every character, so keeping only its matches is the same as isolating them.
        ([split], false)
            if split["behavior"] == if split["invert"] == true { "Removed" } else { "Isolated" } =>
        {
            PATTERNS.iter().find(|known| split["pattern"]["Regex"] == known.1).map(|known| known.0)
        }
        _ => None,
    }
}

/// Whether these steps mark spaces as SentencePiece does, and do nothing else.
fn only_marks_spaces(normalizers: &[Value], splitters: &[Value]) -> bool {
    let mark = SPACE.to_string();
    let replaces = |step: &Value| step["pattern"]["String"] == " " && step["content"] == *mark;
    if !normalizers.iter().all(|step| replaces(step) || step["prepend"] == *mark) {
        return false;
    }
    let is_marked = normalizers.iter().any(replaces);
    match splitters {
        [] => is_marked,
        [step] if step["type"] == "Metaspace" => step["replacement"] == *mark,
        // Gemma splits at spaces, of which none are left by then.
        [step] => is_marked && step["pattern"]["String"] == " " && step["invert"] == false,
        _ => false,
    }
}
