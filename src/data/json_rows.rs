//! The rows of JSON Lines or of one JSON list, one at a time. A row may span lines.

use std::io::{BufRead, BufReader};

use serde::de::IgnoredAny;
use serde_json::Value;

use super::row_file::RowFile;
use crate::Result;
use crate::text::{excerpt, read_fault};

const LONGEST_ROW: usize = 64 << 20;
/// A row is checked each time that its length doubles from here, so that a lost brace does not swallow the file.
const FIRST_CHECK: usize = 64 << 10;
/// What may lie between rows: white space, commas, the marks of files that were joined, and DOS's Ctrl-Z.
const FILLER: &[u8] = b" \t\r\n,\xef\xbb\xbf\x1a";

pub(super) struct JsonRow {
    /// Where it starts.
    pub line: u64,
    pub value: Value,
    /// An upper bound on what it takes, as text and as a value.
    pub bytes: u64,
}

pub(super) struct JsonRows<'a> {
    file: &'a RowFile<'a>,
    reader: Box<dyn BufRead>,
    line: u64,
    after_return: bool,
    /// The line on which the list of rows began, while it is open.
    list: Option<u64>,
    /// The bytes that have been read of the next row.
    text: Vec<u8>,
}

/// Follows one row's brackets.
#[derive(Default)]
struct Nesting {
    depth: usize,
    values: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Whether `byte` is the row's last. A line's end inside a string is, since the row cannot be mended.
    fn ends_with(&mut self, byte: u8) -> bool {
        match byte {
            _ if std::mem::take(&mut self.escaped) => {}
            b'"' => self.in_string = !self.in_string,
            b'\n' | b'\r' => return self.in_string || self.depth == 0,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'{' | b'[' => {
                self.depth += 1;
                self.values += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            b',' | b':' => self.values += 1,
            _ => {}
        }
        false
    }

    /// An upper bound. The text lies in a buffer that doubles and is copied twice, and each value is a node in
    /// lists that double.
    fn parsing_bytes(&self, length: usize) -> u64 {
        (6 * length + 384 * self.values) as u64
    }
}

impl<'a> JsonRows<'a> {
    pub(super) fn new(file: &'a RowFile<'a>) -> Result<Self> {
        let reader = Box::new(BufReader::new(file.text()?));
        Ok(Self { file, reader, line: 1, after_return: false, list: None, text: Vec::new() })
    }

    fn next_byte(&mut self) -> Result<Option<u8>> {
        let buffer = self.reader.fill_buf().map_err(|cause| read_fault(&self.file.input.path, cause))?;
        let Some(&byte) = buffer.first() else { return Ok(None) };
        self.reader.consume(1);
        self.line += u64::from(byte == b'\r' || (byte == b'\n' && !self.after_return));
        self.after_return = byte == b'\r';
        Ok(Some(byte))
    }

    /// Passes what lies between rows, and gives the next one's first byte.
    fn first_byte(&mut self) -> Result<Option<u8>> {
        loop {
            match (self.next_byte()?, self.list) {
                (None, Some(line)) => {
                    return Err(self.file.fault(line, "this list is never closed; is the file cut short?"));
                }
                (Some(b'['), None) => self.list = Some(self.line),
                (Some(b']'), Some(_)) => self.list = None,
                (Some(byte), _) if FILLER.contains(&byte) => {}
                (byte, _) => return Ok(byte),
            }
        }
    }

    pub(super) fn next(&mut self) -> Result<Option<JsonRow>> {
        let mut next = self.first_byte()?;
        if next.is_none() {
            return Ok(None);
        }
        let line = self.line;
        let mut nesting = Nesting::default();
        self.text.clear();
        while let Some(byte) = next {
            self.text.push(byte);
            if nesting.ends_with(byte) {
                break;
            }
            if self.text.len() >= FIRST_CHECK && self.text.len().is_power_of_two() {
                self.check_unfinished(line, &nesting)?;
            }
            next = self.next_byte()?;
        }
        let length = self.text.len();
        let bytes = nesting.parsing_bytes(length);
        self.file.make_room(line, bytes)?;
        let value = serde_json::from_slice(&self.text).map_err(|error| self.fault(line, &error))?;
        Ok(Some(JsonRow { line, value, bytes }))
    }

    fn check_unfinished(&self, line: u64, nesting: &Nesting) -> Result<()> {
        if let Err(error) = serde_json::from_slice::<IgnoredAny>(&self.text)
            && !error.is_eof()
        {
            return Err(self.fault(line, &error));
        }
        if self.text.len() >= LONGEST_ROW {
            return Err(self.file.fault(line, "the row is longer than the limit of 64 MiB"));
        }
        self.file.make_room(line, nesting.parsing_bytes(self.text.len()))
    }

    /// What is wrong with the row that starts on `line`.
    fn fault(&self, line: u64, error: &serde_json::Error) -> crate::Error {
        let start = String::from_utf8_lossy(&self.text[..self.text.len().min(256)]);
        if !start.starts_with(['{', '[']) {
            let cause = format!("expected a JSON object for each row; found `{}`", excerpt(start.trim_end()));
            return self.file.fault(line, cause);
        }
        let whole = error.to_string();
        let cause = whole.split(" at line ").next().unwrap_or(&whole);
        let detail = match error.line() as u64 {
            _ if error.is_eof() => "the file ends inside it".into(),
            _ if self.text.ends_with(b"\n") || self.text.ends_with(b"\r") => {
                r"a string is not closed on its line; write a line break in a text as \n".into()
            }
            1 => format!("{cause} at column {}", error.column()),
            within => format!("{cause} on line {}", line + within - 1),
        };
        self.file.fault(line, format!("this row is not valid JSON: {detail}"))
    }
}
