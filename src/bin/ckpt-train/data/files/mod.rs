//! Reading the files that a config names.

pub(crate) mod input;
pub(crate) mod json_rows;
pub(crate) mod panics;
pub(crate) mod row_file;
pub(crate) mod watch;
