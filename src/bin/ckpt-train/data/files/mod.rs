//! Reading the files that a config names.

pub(super) mod input;
pub(super) mod json_rows;
pub(super) mod json_walk;
pub(super) mod panics;
pub(super) mod row_file;
pub(super) mod watch;
