//! Notices when a file that is read during a run has been written to.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ckpt_train::{Error, Result};

/// Holds the file open, as its reader does, so another file that takes over the name is no change.
pub(crate) struct Watch {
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
    pub(crate) fn begin(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        Some(Self { path: path.into(), opened_as: stamp(&file), file })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let now = stamp(&self.file);
        if now == self.opened_as {
            return Ok(());
        }
        let length = |stamp: Option<(u64, _)>| stamp.map(|stamp| stamp.0);
        let cause = if length(now) == length(self.opened_as) {
            "the file changed while it was being read, or was only touched: it has the same length but a new \
             modification time; once it holds the right data and nothing writes to it, run again"
        } else {
            "the file changed while it was being read; restore it or let the writer finish, then run again"
        };
        Err(Error::in_file(&self.path, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_only_touched_is_not_said_for_sure_to_have_changed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let watch = Watch::begin(file.path()).unwrap();
        watch.check().unwrap();
        file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert!(watch.check().unwrap_err().to_string().contains("or was only touched"));
        file.as_file().set_len(1).unwrap();
        assert!(!watch.check().unwrap_err().to_string().contains("touched"));
    }
}
