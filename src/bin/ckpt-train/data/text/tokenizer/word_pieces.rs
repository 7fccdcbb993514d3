//! Writes a `tokenizer.json` with the tokens of a BERT's `vocab.txt`, one at a time. Its settings add the rest.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use ckpt_train::{Error, Result};
use serde_json::json;

use super::settings::{Class, TokenizerSettings};
use crate::config::Architecture;
use crate::text::{excerpt, on_line};

const LONGEST_LINE: u64 = 64 << 10;

/// A temporary file, from the `vocabulary` at `path`.
pub(super) fn convert(path: &Path, mut vocabulary: &File, settings: &TokenizerSettings) -> Result<File> {
    Architecture(&settings.keys)
        .only("tokenizer_class", "BERT's, unless a tokenizer.json lies beside it", |_| {
            settings.class == Class::Bert
        })
        .map_err(|cause| Error::in_file(&settings.path, cause))?;
    let needed = ["unk_token", "cls_token", "sep_token"].map(|name| settings.token(name).unwrap_or(name));
    let mut missing = needed.to_vec();
    let unwritable = |cause: io::Error| Error::io(&std::env::temp_dir())(cause);
    let file = tempfile::tempfile().map_err(unwritable)?;
    let mut out = BufWriter::new(&file);
    out.write_all(br#"{"model":{"vocab":{"#).map_err(unwritable)?;

    vocabulary.rewind().map_err(Error::io(path))?;
    let mut lines = BufReader::new(vocabulary);
    let mut line = String::new();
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
        missing.retain(|needed| *needed != token);
        write!(out, "{}{}:{id}", if id == 0 { "" } else { "," }, json!(token)).map_err(unwritable)?;
    }
    if let Some(token) = missing.first() {
        return Err(Error::in_file(path, format!("it has no `{}`, which BERT needs", excerpt(token))));
    }
    write!(
        out,
        r###"}},"type":"WordPiece","unk_token":{},"continuing_subword_prefix":"##","max_input_chars_per_word":100}},
        "pre_tokenizer":{{"type":"BertPreTokenizer"}}}}"###,
        json!(needed[0]),
    )
    .and_then(|()| out.flush())
    .map_err(unwritable)?;
    drop(out);
    Ok(file)
}
