//! A queue of files' names, which waits in a temporary file once it is long.

use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use ckpt_train::Result;
use tempfile::SpooledTempFile;

use super::inputs::temporary_file_fault;
use crate::terminal::os_string;

pub(super) const HELD_NAME_BYTES: usize = 128 << 10;

pub(super) struct Names {
    /// Each ends in a zero byte.
    file: BufWriter<SpooledTempFile>,
    pub count: u64,
}

impl Names {
    pub(super) fn new() -> Self {
        Self { file: BufWriter::new(SpooledTempFile::new(HELD_NAME_BYTES)), count: 0 }
    }

    pub(super) fn push(&mut self, path: &Path) -> Result<()> {
        self.count += 1;
        let name = path.as_os_str().as_encoded_bytes();
        self.file.write_all(name).and_then(|()| self.file.write_all(&[0])).map_err(temporary_file_fault)
    }

    pub(super) fn read(self) -> Result<impl Iterator<Item = Result<PathBuf>>> {
        let mut file = self.file.into_inner().map_err(|error| temporary_file_fault(error.into_error()))?;
        file.rewind().map_err(temporary_file_fault)?;
        let names = BufReader::new(file).split(0);
        Ok(names.map(|name| Ok(os_string::from_bytes(name.map_err(temporary_file_fault)?).into())))
    }
}
