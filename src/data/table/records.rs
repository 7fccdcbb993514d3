//! Splits delimited text into records.
//!
//! The usual CSV parsers forgive a stray quote by swallowing the rows after it, without bound and
//! without a word. This one stops at the line, which also lets a file's dialect be found by trial.

use super::file::TableFile;
use crate::Result;
use crate::text::{Lines, MAX_LINE_BYTES};

/// As many as a spreadsheet has.
const MAX_FIELDS: usize = 16_384;

const QUOTE_ADVICE: &str = "double each quote inside a quoted field, or set data.quoted = false";

#[derive(Clone, Copy, Debug)]
pub(super) struct Dialect {
    pub(super) delimiter: char,
    /// Whether a field may stand in double quotes, or a quote is text like any other.
    pub(super) quoted: bool,
}

/// A row that is not blank.
pub(super) struct Record {
    /// Where it starts.
    pub(super) line: u64,
    /// Trimmed, and without the empty ones at the end.
    pub(super) fields: Vec<String>,
    /// How many fields there were, empty ones included.
    pub(super) width: usize,
    /// Its quotes are such as no CSV writer leaves.
    pub(super) odd_quotes: bool,
}

impl Record {
    /// An upper bound on its memory.
    pub(super) fn bytes(&self) -> u64 {
        (self.fields.iter().map(String::len).sum::<usize>() + 64 * self.width) as u64
    }

    /// How many fields are not empty.
    pub(super) fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.is_empty()).count()
    }
}

pub(super) struct Records<'a> {
    file: &'a TableFile<'a>,
    lines: Lines<'a>,
    dialect: Dialect,
}

impl<'a> Records<'a> {
    pub(super) fn new(file: &'a TableFile<'a>, dialect: Dialect) -> Result<Self> {
        Ok(Self { file, lines: file.lines()?, dialect })
    }

    pub(super) fn next(&mut self) -> Result<Option<Record>> {
        while let Some(mut record) = self.next_or_blank()? {
            record.width = record.fields.len();
            let last = record.fields.iter().rposition(|field| !field.is_empty());
            if let Some(last) = last {
                record.fields.truncate(last + 1);
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    fn next_or_blank(&mut self) -> Result<Option<Record>> {
        let Dialect { delimiter, quoted } = self.dialect;
        let is_padding = |c: char| c == ' ' && c != delimiter;
        let Some((line, mut rest)) = self.lines.next()? else { return Ok(None) };
        let mut record = Record { line, fields: Vec::new(), width: 0, odd_quotes: false };
        let mut joined_bytes = rest.len();
        loop {
            if let Some(inside) = rest.trim_start_matches(is_padding).strip_prefix('"').filter(|_| quoted) {
                let mut field = String::new();
                rest = inside;
                rest = loop {
                    if let Some(after) = unquote(rest, &mut field) {
                        break after.trim_start_matches(is_padding);
                    }
                    field.push('\n');
                    match self.lines.next()? {
                        Some((_, text)) if joined_bytes + text.len() < MAX_LINE_BYTES => rest = text,
                        _ => {
                            return Err(self
                                .file
                                .fault(line, format!("a quote is never closed; {QUOTE_ADVICE}")));
                        }
                    }
                    joined_bytes += rest.len() + 1;
                };
                if !rest.is_empty() && !rest.starts_with(delimiter) {
                    return Err(self
                        .file
                        .fault(line, format!("text follows a closing quote; {QUOTE_ADVICE}")));
                }
                // More likely one stray quote that was closed by another, some rows further on.
                record.odd_quotes |= field.contains('\n') && field.contains(delimiter);
                record.fields.push(field.trim().to_owned());
            } else {
                let field;
                (field, rest) = rest.split_at(rest.find(delimiter).unwrap_or(rest.len()));
                record.odd_quotes |= field.contains('"');
                record.fields.push(field.trim().to_owned());
            }
            match rest.strip_prefix(delimiter) {
                None => return Ok(Some(record)),
                Some(after) if record.fields.len() < MAX_FIELDS => rest = after,
                Some(_) => {
                    return Err(self
                        .file
                        .fault(line, format!("the row passes the limit of {MAX_FIELDS} fields")));
                }
            }
        }
    }
}

/// Appends quoted text to `field`. Gives what follows the closing quote, if this line has one.
fn unquote<'a>(mut text: &'a str, field: &mut String) -> Option<&'a str> {
    while let Some((before, after)) = text.split_once('"') {
        field.push_str(before);
        let Some(after) = after.strip_prefix('"') else { return Some(after) };
        field.push('"');
        text = after;
    }
    field.push_str(text);
    None
}
