//! Counts the rows that are skipped or cut.

use crate::data::files::row_file::RowFile;
use crate::text::counted;

/// Rows that share a fate, for one notice about them all.
#[derive(Default)]
pub(in crate::data) struct Tally {
    pub count: u64,
    first_line: u64,
}

impl Tally {
    pub(in crate::data) fn add(&mut self, line: u64) {
        self.first_line = if self.count == 0 { line } else { self.first_line };
        self.count += 1;
    }

    pub(in crate::data) fn report(&self, file: &RowFile<'_>, verb: &str, why: &str) {
        if self.count > 0 {
            let rows = counted(self.count, "row");
            file.notice(&format!("{verb} {rows} {why}, the first on line {}", self.first_line));
        }
    }
}
