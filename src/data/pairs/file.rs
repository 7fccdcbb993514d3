//! A file of pairs whose encoding is known, so that it can be read any number of times.

use std::cell::Cell;

use encoding_rs::Encoding;

use crate::config::DataConfig;
use crate::data::footprint::{Allowance, Need};
use crate::data::input::Input;
use crate::data::notices::Notices;
use crate::error::shown;
use crate::text::{Lines, on_line};
use crate::{Error, Result};

/// Takes one pair: its line, and its source and target.
pub(super) type Visit<'a> = dyn FnMut(u64, [&str; 2]) -> Result<()> + 'a;

pub(super) struct PairsFile<'a> {
    pub input: &'a Input,
    pub config: &'a DataConfig,
    /// An upper bound on what parsing any row so far has taken.
    pub parsing_bytes: Cell<u64>,
    encoding: &'static Encoding,
    allowance: Allowance,
    notices: &'a Notices,
}

impl<'a> PairsFile<'a> {
    pub(super) fn open(
        input: &'a Input,
        config: &'a DataConfig,
        allowance: Allowance,
        notices: &'a Notices,
    ) -> Result<Self> {
        let encoding = input.encoding(config, notices)?;
        Ok(Self { input, config, parsing_bytes: Cell::new(0), encoding, allowance, notices })
    }

    pub(super) fn lines(&self) -> Result<Lines<'a>> {
        Ok(Lines::new(&self.input.path, self.input.stream()?, self.encoding))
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
