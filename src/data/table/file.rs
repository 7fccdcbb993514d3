//! A table whose encoding is known, so that it can be read any number of times.

use std::cell::Cell;

use encoding_rs::Encoding;

use super::columns::Roles;
use crate::config::DataConfig;
use crate::data::footprint::{Allowance, Need};
use crate::data::input::Input;
use crate::data::notices::Notices;
use crate::error::shown;
use crate::text::{Lines, on_line};
use crate::{Error, Result};

/// Takes one row: its line, and its two fields in the order of their [`Roles`].
pub(in crate::data) type Visit<'a> = dyn FnMut(u64, [&str; 2]) -> Result<()> + 'a;

pub(in crate::data) struct TableFile<'a> {
    pub input: &'a Input,
    pub roles: Roles,
    pub config: &'a DataConfig,
    /// An upper bound on what parsing any row so far has taken.
    pub parsing_bytes: Cell<u64>,
    encoding: &'static Encoding,
    allowance: Allowance,
    notices: &'a Notices,
}

impl<'a> TableFile<'a> {
    pub(in crate::data) fn open(
        input: &'a Input,
        roles: Roles,
        config: &'a DataConfig,
        allowance: Allowance,
        notices: &'a Notices,
    ) -> Result<Self> {
        let encoding = input.encoding(config, notices)?;
        Ok(Self { input, roles, config, parsing_bytes: Cell::new(0), encoding, allowance, notices })
    }

    pub(in crate::data) fn lines(&self) -> Result<Lines<'a>> {
        Ok(Lines::new(&self.input.path, self.input.stream()?, self.encoding))
    }

    /// Notes that parsing the row on `line` takes up to `bytes`, unless the budget has no room for that.
    pub(in crate::data) fn make_room(&self, line: u64, bytes: u64) -> Result<()> {
        // Ordinary rows fit in the program's overhead, whatever is left of the allowance.
        const ORDINARY: u64 = 1 << 20;
        if bytes > ORDINARY && !self.allowance.admits(bytes) {
            let place = format!("{}:{line}", shown(&self.input.path));
            return Err(self.allowance.refuse(place, Need::LongRows.of(bytes)));
        }
        self.parsing_bytes.update(|most| most.max(bytes));
        Ok(())
    }

    pub(in crate::data) fn fault(&self, line: u64, cause: impl std::fmt::Display) -> Error {
        on_line(&self.input.path, line, cause)
    }

    pub(in crate::data) fn notice(&self, text: &str) {
        self.notices.push(format!("{}: {text}", shown(&self.input.path)));
    }
}
