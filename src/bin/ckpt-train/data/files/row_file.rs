//! A file of rows, which can be read any number of times.

use std::cell::Cell;
use std::io::Read;

use ckpt_train::{Error, Result};
use encoding_rs::Encoding;

use super::input::Input;
use crate::config::DataConfig;
use crate::data::footprint::{Allowance, Need};
use crate::terminal::output::note_once;
use crate::text::{Decoded, Lines, encoding, on_line, shown};

pub(crate) struct RowFile<'a> {
    pub input: &'a Input,
    /// An upper bound on what parsing any row so far has taken.
    pub parsing_bytes: Cell<u64>,
    encoding: &'static Encoding,
    allowance: Allowance,
}

impl<'a> RowFile<'a> {
    pub(crate) fn new(input: &'a Input, config: &DataConfig, allowance: Allowance) -> Self {
        let encoding = encoding(config.encoding.as_deref());
        Self { input, parsing_bytes: Cell::new(0), encoding, allowance }
    }

    pub(crate) fn lines(&self) -> Result<Lines<'a>> {
        Ok(Lines::new(&self.input.path, self.text()?))
    }

    /// Its content as UTF-8.
    pub(crate) fn text(&self) -> Result<Decoded<Box<dyn Read>>> {
        Ok(Decoded::new(&self.input.path, self.input.stream()?, self.encoding))
    }

    /// Notes that parsing the row on `line` takes up to `bytes`, unless the budget has no room for that.
    pub(crate) fn make_room(&self, line: u64, bytes: u64) -> Result<()> {
        // Ordinary rows fit in the program's overhead, whatever is left of the allowance.
        const ORDINARY: u64 = 1 << 20;
        if bytes > ORDINARY && !self.allowance.admits(bytes) {
            let place = format!("{}:{line}", shown(&self.input.path));
            return Err(self.allowance.refuse(place, Need::LongRows.of(bytes)));
        }
        self.parsing_bytes.update(|most| most.max(bytes));
        Ok(())
    }

    pub(crate) fn fault(&self, line: u64, cause: impl std::fmt::Display) -> Error {
        on_line(&self.input.path, line, cause)
    }

    pub(crate) fn notice(&self, text: &str) {
        note_once(format!("{}: {text}", shown(&self.input.path)));
    }
}
