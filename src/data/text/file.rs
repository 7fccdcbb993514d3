//! One file of `text` data, read from start to end: one document, or JSON rows that each hold one.

use std::io::Read;
use std::path::Path;

use serde::de::IgnoredAny;

use super::pieces::{LONGEST_PIECE, for_each_piece};
use crate::config::DataConfig;
use crate::data::footprint::Allowance;
use crate::data::input::Input;
use crate::data::json_rows::{JsonRow, JsonRows};
use crate::data::notices::Notices;
use crate::data::row_file::RowFile;
use crate::data::table::Tally;
use crate::text::read_fault;
use crate::{Error, Result};

/// Some of a document, with LF for CRLF.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub text: &'a str,
    /// Whether it starts its document.
    pub is_first: bool,
    pub path: &'a Path,
    /// The line that it starts on, or that its row does.
    pub line: u64,
    pub is_in_row: bool,
}

type Visit<'a> = dyn FnMut(Piece) -> Result<()> + 'a;

pub(super) struct TextFile<'a> {
    file: RowFile<'a>,
    has_rows: bool,
}

impl<'a> TextFile<'a> {
    pub(super) fn open(
        input: &'a Input,
        config: &DataConfig,
        allowance: Allowance,
        notices: &'a Notices,
    ) -> Result<Self> {
        let file = RowFile::open(input, config, allowance, notices)?;
        let mut start = Vec::new();
        file.text()?
            .take(LONGEST_PIECE as u64)
            .read_to_end(&mut start)
            .map_err(|cause| read_fault(&input.path, cause))?;
        let is_named = input.is_named(&[".json", ".jsonl", ".ndjson"]);
        let mut has_rows = false;
        if is_named || starts_as_json(&start) {
            // A file that is not named as JSON may only look like it, and then no fault in it is an error.
            has_rows = match rows_have_text(&file, if is_named { 1 } else { usize::MAX }) {
                Err(Error::Input(_)) if !is_named => false,
                found => found?,
            };
            if !has_rows {
                file.notice(
                    "this looks like JSON or JSON Lines, but not every row has a `text`, so it is read as it is, and \
                     the model will learn its braces, keys and escapes too; for conversations, set data.kind = \"chat\"",
                );
            }
        }
        Ok(Self { file, has_rows })
    }

    pub(super) fn parsing_bytes(&self) -> u64 {
        self.file.parsing_bytes.get()
    }

    pub(super) fn for_each_piece(&self, visit: &mut Visit) -> Result<()> {
        if !self.has_rows {
            return self.read_document(&mut self.file.text()?, None, visit);
        }
        let mut rows = JsonRows::new(&self.file)?;
        let mut empty = Tally::default();
        while let Some(row) = rows.next()? {
            let missing =
                || self.file.fault(row.line, "this row has no `text` that is a string, as the first has");
            match text_of(&row).ok_or_else(missing)? {
                text if text.trim().is_empty() => empty.add(row.line),
                text => self.read_document(&mut text.as_bytes(), Some(row.line), visit)?,
            }
        }
        empty.report(&self.file, "skipped", "with an empty text");
        Ok(())
    }

    fn read_document(&self, source: &mut dyn Read, row_line: Option<u64>, visit: &mut Visit) -> Result<()> {
        let path = &self.file.input.path;
        let mut is_first = true;
        for_each_piece(path, source, |text, line| {
            visit(Piece {
                text: &text.replace("\r\n", "\n"),
                is_first: std::mem::take(&mut is_first),
                path,
                line: row_line.unwrap_or(line),
                is_in_row: row_line.is_some(),
            })
        })
    }
}

/// A null is an empty text.
fn text_of(row: &JsonRow) -> Option<&str> {
    let text = row.value.get("text")?;
    if text.is_null() { Some("") } else { text.as_str() }
}

/// Whether the first `count` rows do.
fn rows_have_text(file: &RowFile, count: usize) -> Result<bool> {
    let mut rows = JsonRows::new(file)?;
    for _ in 0..count {
        match rows.next()? {
            Some(row) if text_of(&row).is_none() => return Ok(false),
            Some(_) => {}
            None => break,
        }
    }
    Ok(true)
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
