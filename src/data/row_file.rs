//! A file of rows, which can be read any number of times.

use std::cell::Cell;
use std::io::Read;

use encoding_rs::Encoding;

use super::footprint::{Allowance, Need};
use super::input::Input;
use super::notices::Notices;
use crate::config::DataConfig;
use crate::error::shown;
use crate::text::{Decoded, Lines, encoding, on_line};
use crate::{Error, Result};

pub(super) struct RowFile<'a> {
    pub input: &'a Input,
    /// An upper bound on what parsing any row so far has taken.
    pub parsing_bytes: Cell<u64>,
    encoding: &'static Encoding,
    allowance: Allowance,
    notices: &'a Notices,
}

impl<'a> RowFile<'a> {
    pub(super) fn open(
        input: &'a Input,
        config: &DataConfig,
        allowance: Allowance,
        notices: &'a Notices,
    ) -> Result<Self> {
        let encoding = encoding(config.encoding.as_deref());
        Ok(Self { input, parsing_bytes: Cell::new(0), encoding, allowance, notices })
    }

    pub(super) fn lines(&self) -> Result<Lines<'a>> {
        Ok(Lines::new(&self.input.path, self.text()?))
    }

    /// Its content as UTF-8.
    pub(super) fn text(&self) -> Result<Decoded<Box<dyn Read>>> {
        Ok(Decoded::new(&self.input.path, self.input.stream()?, self.encoding))
    }

    /// Notes that parsing the row on `line` takes up to `bytes`, unless the budget has no room for that.
    pub(super) fn make_room(&self, line: u64, bytes: u64) -> Result<()> {
        // Ordinary rows fit in the program's overhead, whatever is left of the allowance.
        const ORDINARY: u64 = 1 << 20;
        if bytes > ORDINARY && !self.allowance.admits(bytes) {
            let place = format!("{}:{line}", shown(&self.input.path));
            return Err(self.allowance.refuse(place, Need::LongRows.of(bytes)));
        }
        self.parsing_bytes.update(|most| most.max(bytes));
        Ok(())
    }

    pub(super) fn fault(&self, line: u64, cause: impl std::fmt::Display) -> Error {
        on_line(&self.input.path, line, cause)
    }

    pub(super) fn notice(&self, text: &str) {
        self.notices.push(format!("{}: {text}", shown(&self.input.path)));
    }
}
