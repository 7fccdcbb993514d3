//! One file of `text` data, read from start to end.

use std::io::Read;
use std::path::Path;

use encoding_rs::Encoding;
use serde::de::IgnoredAny;

use super::codec::Codec;
use super::pieces::{LONGEST_PIECE, for_each_piece};
use crate::Result;
use crate::config::DataConfig;
use crate::data::input::{Input, Scratch, Store};
use crate::data::notices::Notices;
use crate::error::shown;
use crate::text::{decoded, on_line};

pub(super) struct TextFile<'a> {
    input: &'a Input,
    encoding: &'static Encoding,
}

impl<'a> TextFile<'a> {
    pub(super) fn open(input: &'a Input, config: &DataConfig, notices: &Notices) -> Result<Self> {
        let encoding = input.encoding(config, notices)?;
        let mut start = Vec::new();
        let mut head = decoded(input.stream()?, encoding).take(LONGEST_PIECE as u64);
        head.read_to_end(&mut start).map_err(|cause| input.fault(cause))?;
        if input.is_named(&[".json", ".jsonl", ".ndjson"]) || starts_as_json(&start) {
            notices.push(format!(
                "{}: this looks like JSON or JSON Lines, but `text` data is read as it is, so the model will learn \
                 its braces, keys and escapes too; to train on the texts alone, write them to a plain file",
                shown(&input.path)
            ));
        }
        Ok(Self { input, encoding })
    }

    pub(super) fn path(&self) -> &Path {
        &self.input.path
    }

    /// Calls `visit` with each piece, with LF for CRLF, and the line that it starts on.
    pub(super) fn for_each_piece(&self, mut visit: impl FnMut(&str, u64) -> Result<()>) -> Result<()> {
        for_each_piece(self.path(), self.input.stream()?, self.encoding, |piece, line| {
            visit(&piece.replace("\r\n", "\n"), line)
        })
    }

    /// Its ids, four bytes each.
    pub(super) fn encode(&self, codec: &Codec, vocab: usize) -> Result<Store> {
        let mut scratch = Scratch::new()?;
        let mut before = None;
        self.for_each_piece(|piece, line| {
            let ids = codec.encode(piece, before, vocab).map_err(|cause| {
                let fails = |text| codec.encode(text, before, vocab).is_err();
                let culprit = piece.split_inclusive('\n').position(fails).unwrap_or(0);
                on_line(self.path(), line + culprit as u64, cause)
            })?;
            before = piece.chars().next_back();
            ids.iter().try_for_each(|id| scratch.write(&id.to_le_bytes()))
        })?;
        scratch.finish()
    }

    /// The sum of `length` over its pieces.
    pub(super) fn measure(&self, length: impl Fn(&str) -> usize) -> Result<u64> {
        let mut total = 0;
        self.for_each_piece(|piece, _| {
            total += length(piece) as u64;
            Ok(())
        })?;
        Ok(total)
    }
}

/// Whether a file begins with an object or a list that has strings in it, and that no prose follows on its line.
fn starts_as_json(start: &[u8]) -> bool {
    if !matches!(start.trim_ascii_start(), [b'{' | b'[', ..]) {
        return false;
    }
    let mut values = serde_json::Deserializer::from_slice(start).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => {
            let (value, rest) = start.split_at(values.byte_offset());
            let next = rest.iter().find(|byte| !matches!(byte, b' ' | b'\t'));
            value.contains(&b'"') && matches!(next, None | Some(b'\n' | b'\r' | b',' | b'{' | b'['))
        }
        // The value goes on beyond what was read.
        Some(Err(error)) => error.is_eof() && start.contains(&b'"'),
        None => false,
    }
}
