//! Writes the `tokenizer.json` that Transformers would make of a BERT's `vocab.txt`, a token at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use serde_json::{Value, json};

use crate::checkpoint::{ADDED_TOKENS, TOKENIZER_SETTINGS};
use crate::config::{Architecture, Pretrained};
use crate::text::{excerpt, on_line};
use crate::{Error, Result};

const LONGEST_LINE: u64 = 64 << 10;
/// The classes of tokenizer that are plain WordPiece.
const CLASSES: [&str; 3] = ["BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"];

/// What `tokenizer_config.json` says.
struct Settings {
    normalizer: Value,
    /// The unknown token, the marks at a text's start and end, and the others that are never split.
    special: [String; 5],
    /// By id.
    added: BTreeMap<u64, Value>,
}

fn added_token(content: &str, is_special: bool) -> Value {
    json!({
        "content": content, "special": is_special, "normalized": !is_special,
        "single_word": false, "lstrip": false, "rstrip": false,
    })
}

impl Settings {
    fn read(keys: Architecture) -> Result<Self, String> {
        keys.only("tokenizer_class", "BERT's, unless a tokenizer.json lies beside it", |value| {
            value.as_str().is_some_and(|class| CLASSES.contains(&class.trim_end_matches("Fast")))
        })?;
        let token = |key: &str, default: &str| {
            keys.get(key, Some(default.to_owned()), "a token", |value| {
                value.as_str().or(value["content"].as_str()).map(String::from)
            })
        };
        let listed = keys.find("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        Ok(Self {
            normalizer: json!({
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": keys.flag_or("tokenize_chinese_chars", true)?,
                "strip_accents": keys.find("strip_accents"),
                "lowercase": keys.flag_or("do_lower_case", true)?,
            }),
            special: [
                token("unk_token", "[UNK]")?,
                token("cls_token", "[CLS]")?,
                token("sep_token", "[SEP]")?,
                token("pad_token", "[PAD]")?,
                token("mask_token", "[MASK]")?,
            ],
            added: listed.filter_map(|(id, token)| Some((id.parse().ok()?, token.clone()))).collect(),
        })
    }

    fn of(pretrained: &Pretrained) -> Result<Self> {
        let (path, keys) = pretrained.companion_json(TOKENIZER_SETTINGS)?;
        let mut settings = Self::read(Architecture(&keys)).map_err(|cause| Error::in_file(&path, cause))?;
        let (_, older) = pretrained.companion_json(ADDED_TOKENS)?;
        for (content, id) in older.as_object().into_iter().flatten() {
            if let Some(id) = id.as_u64() {
                settings.added.entry(id).or_insert_with(|| added_token(content, false));
            }
        }
        Ok(settings)
    }
}

/// A temporary file, from the `vocabulary` at `path`.
pub(super) fn convert(path: &Path, mut vocabulary: &File, pretrained: &Pretrained) -> Result<File> {
    let Settings { normalizer, special, mut added } = Settings::of(pretrained)?;
    let unwritable = |cause: io::Error| Error::io(&std::env::temp_dir())(cause);
    let file = tempfile::tempfile().map_err(unwritable)?;
    let mut out = BufWriter::new(&file);
    out.write_all(br#"{"model":{"vocab":{"#).map_err(unwritable)?;

    vocabulary.rewind().map_err(Error::io(path))?;
    let mut lines = BufReader::new(vocabulary);
    let mut line = String::new();
    let mut special_ids = [None; 5];
    for id in 0_u64.. {
        line.clear();
        match lines.by_ref().take(LONGEST_LINE).read_line(&mut line) {
            Ok(0) => break,
            Ok(count) if (count as u64) < LONGEST_LINE => {}
            Ok(_) => return Err(on_line(path, id + 1, "the line is too long for a token")),
            Err(cause) => return Err(on_line(path, id + 1, cause)),
        }
        let token = line.trim_end_matches(['\n', '\r']);
        let token = token.strip_prefix('\u{feff}').filter(|_| id == 0).unwrap_or(token);
        if let Some(place) = special.iter().position(|known| known == token) {
            special_ids[place] = Some(id);
            added.entry(id).or_insert_with(|| added_token(token, true));
        }
        write!(out, "{}{}:{id}", if id == 0 { "" } else { "," }, json!(token)).map_err(unwritable)?;
    }

    let with_id = |place: usize| match special_ids[place] {
        Some(id) => Ok(json!([special[place], id])),
        None => {
            Err(Error::in_file(path, format!("it has no `{}`, which BERT needs", excerpt(&special[place]))))
        }
    };
    let [unknown, start, end] = [with_id(0)?, with_id(1)?, with_id(2)?];
    let added: Vec<Value> = added.into_values().collect();
    write!(
        out,
        r###"}},"type":"WordPiece","unk_token":{},"continuing_subword_prefix":"##","max_input_chars_per_word":100}},
        "normalizer":{normalizer},"pre_tokenizer":{{"type":"BertPreTokenizer"}},"added_tokens":{},
        "post_processor":{{"type":"BertProcessing","cls":{start},"sep":{end}}}}}"###,
        unknown[0],
        json!(added),
    )
    .and_then(|()| out.flush())
    .map_err(unwritable)?;
    drop(out);
    Ok(file)
}
