//! A file that a flag names. It is opened before the work, so that a bad path costs no time, and what
//! it holds is replaced only once there is something to write.

use std::fs::{File, OpenOptions};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use ckpt_train::{Error, Result};

use crate::terminal::output::say;
use crate::text::shown;

pub(crate) struct Destination {
    path: PathBuf,
    file: File,
    /// Whether to delete it if it stays empty.
    created: bool,
}

impl Destination {
    /// `None` if the `flag` was not given. It may not name one of the `taken` files.
    pub(crate) fn open(flag: &str, path: Option<&Path>, taken: &[&Path]) -> Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let refusal = |cause: &dyn std::fmt::Display| {
            Error::in_file(path, format!("cannot write {flag} here: {cause}"))
        };
        let real = path.canonicalize().ok();
        if real.is_some() && taken.iter().any(|other| other.canonicalize().ok() == real) {
            return Err(refusal(&"the command already uses this file"));
        }
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path);
        Ok(Some(Self {
            path: path.into(),
            file: file.map_err(|cause| refusal(&cause))?,
            created: real.is_none(),
        }))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Empties the file, unless it is a pipe or the like, and gives a way to fill it.
    pub(crate) fn begin(&self) -> Result<BufWriter<&File>> {
        if self.file.metadata().is_ok_and(|about| about.is_file()) {
            self.file.set_len(0).map_err(Error::io(&self.path))?;
        }
        Ok(BufWriter::new(&self.file))
    }

    pub(crate) fn fill(&self, contents: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
        let mut out = self.begin()?;
        contents(&mut out).and_then(|()| out.flush()).map_err(Error::io(&self.path))
    }

    pub(crate) fn announce(&self) {
        say(format_args!("wrote {}", shown(&self.path)));
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if self.created && self.file.metadata().is_ok_and(|about| about.len() == 0) {
            // The command has failed, and says why.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
