//! A file of rows, of which two columns are wanted.

use std::cell::Cell;

use super::columns::Roles;
use crate::Result;
use crate::config::DataConfig;
use crate::data::footprint::Allowance;
use crate::data::input::Input;
use crate::data::notices::Notices;
use crate::data::row_file::RowFile;

/// Takes one row: its line, and its two fields in the order of their [`Roles`].
pub(in crate::data) type Visit<'a> = dyn FnMut(u64, [&str; 2]) -> Result<()> + 'a;

pub(in crate::data) struct TableFile<'a> {
    rows: RowFile<'a>,
    pub roles: Roles,
    pub config: &'a DataConfig,
    /// The line of a first row that was read as an example, though its fields could be names.
    pub possible_header: Cell<Option<u64>>,
}

impl<'a> TableFile<'a> {
    pub(in crate::data) fn open(
        input: &'a Input,
        roles: Roles,
        config: &'a DataConfig,
        allowance: Allowance,
        notices: &'a Notices,
    ) -> Result<Self> {
        Ok(Self {
            rows: RowFile::open(input, config, allowance, notices)?,
            roles,
            config,
            possible_header: Cell::new(None),
        })
    }
}

impl<'a> std::ops::Deref for TableFile<'a> {
    type Target = RowFile<'a>;

    fn deref(&self) -> &RowFile<'a> {
        &self.rows
    }
}
