//! Prints `predict`'s answers as they come, as text or inside one JSON object, so that none is kept.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::cli::output::{print_part, write_json, write_out};
use crate::{Bytes, Result};

pub(super) struct Answers {
    pub is_json: bool,
    checkpoint: String,
    /// Whether the JSON object and its list have been opened.
    is_begun: bool,
    /// Whether an answer is half written, and ends inside a string.
    is_in_string: bool,
    is_read: bool,
}

impl Answers {
    pub(super) fn new(checkpoint: String, is_json: bool) -> Self {
        Self { is_json, checkpoint, is_begun: false, is_in_string: false, is_read: true }
    }

    /// False once the reader has had enough, so that work can stop.
    pub(super) fn is_read(&self) -> bool {
        self.is_read
    }

    fn write(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.is_read = self.is_read && write_out(write)?;
        Ok(())
    }

    /// Opens the object, or parts the next answer from the last.
    fn begin_answer(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_begun, true) {
            return self.write(|out| out.write_all(b","));
        }
        let checkpoint = self.checkpoint.clone();
        self.write(|out| {
            out.write_all(br#"{"checkpoint":"#)?;
            write_json(out, &checkpoint)?;
            out.write_all(br#","predictions":["#)
        })
    }

    /// A whole answer, for `--json`.
    pub(super) fn add_json(&mut self, answer: &impl Serialize) -> Result<()> {
        self.begin_answer()?;
        self.write(|out| write_json(out, answer))
    }

    /// In JSON, what [`Self::add_text`] gives from now on is the answer's string called `name`.
    pub(super) fn begin_field(&mut self, name: &str) -> Result<()> {
        if !self.is_json {
            return Ok(());
        }
        if std::mem::replace(&mut self.is_in_string, true) {
            return self.write(|out| write!(out, r#"","{name}":""#));
        }
        self.begin_answer()?;
        self.write(|out| write!(out, r#"{{"{name}":""#))
    }

    pub(super) fn add_text(&mut self, text: impl Display) -> Result<()> {
        if !self.is_json {
            self.is_read = self.is_read && print_part(text)?;
            return Ok(());
        }
        self.write(|out| {
            let mut quoted = Vec::new();
            write_json(&mut quoted, &text.to_string())?;
            out.write_all(&quoted[1..quoted.len() - 1])
        })
    }

    /// Ends an answer that was given by [`Self::add_text`].
    pub(super) fn end_answer(&mut self) -> Result<()> {
        self.is_in_string = false;
        let end: &[u8] = if self.is_json { br#""}"# } else { b"\n" };
        self.write(|out| out.write_all(end))
    }

    /// Passes `outcome` on. JSON that has begun is closed even after an error, which it then holds.
    pub(super) fn finish(mut self, outcome: Result<()>, peak: Bytes) -> Result<()> {
        if !self.is_json || (outcome.is_err() && !self.is_begun) {
            return outcome;
        }
        let closed = self.close(outcome.as_ref().err().map(ToString::to_string), peak);
        outcome.and(closed)
    }

    fn close(&mut self, error: Option<String>, peak: Bytes) -> Result<()> {
        if self.is_in_string {
            self.end_answer()?;
        }
        if !self.is_begun {
            self.begin_answer()?;
        }
        self.write(|out| {
            write!(out, r#"],"peak_bytes":{}"#, peak.get())?;
            if let Some(error) = error {
                out.write_all(br#","error":"#)?;
                write_json(out, &error)?;
            }
            out.write_all(b"}\n")
        })
    }
}
