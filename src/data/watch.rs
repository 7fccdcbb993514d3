//! Notices when a file that is read during a run has been written to.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Error, Result};

/// Holds the file open, as its reader does, so another file that takes over the name is no change.
pub(super) struct Watch {
    path: PathBuf,
    file: File,
    opened_as: Option<(u64, Option<SystemTime>)>,
}

/// The length, and the time of the last write.
fn stamp(file: &File) -> Option<(u64, Option<SystemTime>)> {
    file.metadata().ok().map(|about| (about.len(), about.modified().ok()))
}

impl Watch {
    /// To be called before the file is checked. `None` if it is no plain file, which its reader will report.
    pub(super) fn begin(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        Some(Self { path: path.into(), opened_as: stamp(&file), file })
    }

    pub(super) fn check(&self) -> Result<()> {
        if stamp(&self.file) == self.opened_as {
            return Ok(());
        }
        let cause =
            "the file changed while it was being read; restore it or let the writer finish, then run again";
        Err(Error::in_file(&self.path, cause))
    }
}
