//! Where examples come from: a file or a built-in sample, gzipped or not.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;

use ckpt_train::fs::FileExt;
use ckpt_train::{Error, Result};
use flate2::bufread::MultiGzDecoder;

use super::watch::Watch;
use crate::config::{DataConfig, DataKind};
use crate::data::samples;
use crate::data::splits::Splits;

/// An upper bound on the buffers and decompressor of one stream, and the buffers of its consumer.
pub(crate) const STREAM_BYTES: u64 = 384 << 10;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// One thing that a config names.
#[derive(Clone)]
pub(crate) struct Input {
    /// For a sample, only its name in messages.
    pub(crate) path: PathBuf,
    pub(crate) sample: Option<samples::Files>,
}

impl Splits<Input> {
    /// What `data.train` and `data.validation` name. A sample brings its own validation part, unless the config
    /// asks for something else.
    pub(in crate::data) fn of(config: &DataConfig) -> Result<Self> {
        let input = |name: &str, part: fn(&samples::Sample) -> samples::Files| -> Result<Input> {
            let sample = name.strip_prefix("sample:").filter(|_| config.kind != DataKind::Synthetic);
            let sample = sample.map(|name| samples::find(name, config.kind));
            Ok(Input { path: name.into(), sample: sample.transpose()?.map(part) })
        };
        let name = config.train.as_deref().unwrap_or_default();
        let train = input(name, |sample| sample.train)?;
        let own = (train.sample.is_some() && config.validation_fraction.is_none()).then_some(name);
        let validation = config.validation.as_deref().or(own).map(|name| input(name, |s| s.validation));
        Ok(Self { train, validation: validation.transpose()? })
    }

    /// The pages of the binary that reading samples makes resident.
    pub(crate) fn embedded_bytes(&self) -> u64 {
        /// The kernel maps this much around a page that is touched.
        const AROUND: usize = 64 << 10;
        let samples = self.iter().filter_map(|input| input.sample);
        samples.map(|files| (files.examples.len() + files.labels.len() + 2 * AROUND) as u64).sum()
    }
}

impl Input {
    pub(crate) fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), sample: None }
    }

    pub(crate) fn fault(&self, cause: impl Display) -> Error {
        Error::in_file(&self.path, cause)
    }

    /// Whether the name ends in one of `extensions`, a last `.gz` aside.
    pub(crate) fn is_named(&self, extensions: &[&str]) -> bool {
        let name = self.path.to_string_lossy().to_lowercase();
        extensions.iter().any(|extension| name.trim_end_matches(".gz").ends_with(extension))
    }

    fn file(&self) -> Result<File> {
        // Opening a pipe could wait for ever, and it could not be read twice.
        if !self.path.metadata().map_err(|cause| self.fault(cause))?.is_file() {
            return Err(self.fault("expected a file, found a folder or a pipe; check the path and data.kind"));
        }
        File::open(&self.path).map_err(|cause| self.fault(cause))
    }

    /// The content from its start, unpacked.
    pub(crate) fn stream(&self) -> Result<Box<dyn Read>> {
        let mut reader: Box<dyn BufRead> = match self.sample {
            Some(files) => Box::new(files.examples),
            None => Box::new(BufReader::new(self.file()?)),
        };
        let gzipped = reader.fill_buf().map_err(|cause| self.fault(cause))?.starts_with(&GZIP_MAGIC);
        Ok(if gzipped { Box::new(MultiGzDecoder::new(reader)) } else { reader })
    }

    /// The first `most` bytes of that.
    pub(crate) fn head(&self, most: u64) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.stream()?.take(most).read_to_end(&mut head).map_err(|cause| self.fault(cause))?;
        Ok(head)
    }

    /// The content, to be read by offset. Unpacking stops once it has passed `expected` bytes.
    pub(crate) fn unpacked(&self, expected: u64) -> Result<Store> {
        if self.sample.is_none() {
            let watch = Watch::begin(&self.path);
            let file = self.file()?;
            let mut magic = [0; 2];
            if file.read_exact_at(&mut magic, 0).is_err() || magic != GZIP_MAGIC {
                let len = file.metadata().map_err(|cause| self.fault(cause))?.len();
                return Ok(Store { path: self.path.clone(), file, len, watch });
            }
        }
        let mut stream = self.stream()?.take(expected.saturating_add(1));
        let mut scratch = Scratch::new()?;
        let mut buffer = vec![0; 64 << 10];
        loop {
            match stream.read(&mut buffer).map_err(|cause| self.fault(format!("damaged gzip: {cause}")))? {
                0 => return scratch.finish(),
                count => scratch.write(&buffer[..count])?,
            }
        }
    }
}

/// A file that is read by offset, from any thread.
pub(crate) struct Store {
    path: PathBuf,
    file: File,
    pub(crate) len: u64,
    /// Absent for a temporary copy.
    pub(crate) watch: Option<Watch>,
}

impl Store {
    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset).map_err(Error::io(&self.path))
    }
}

/// A temporary file while it is being written. It has no name, so even a kill leaves nothing behind.
pub(crate) struct Scratch {
    writer: BufWriter<File>,
    pub(crate) len: u64,
}

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        let file = tempfile::tempfile().map_err(Self::failure)?;
        Ok(Self { writer: BufWriter::with_capacity(32 << 10, file), len: 0 })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        self.writer.write_all(bytes).map_err(Self::failure)
    }

    pub(crate) fn finish(self) -> Result<Store> {
        let file = self.writer.into_inner().map_err(|error| Self::failure(error.into_error()))?;
        Ok(Store { path: std::env::temp_dir(), file, len: self.len, watch: None })
    }

    fn failure(cause: std::io::Error) -> Error {
        let advice =
            format!("cannot write a temporary copy of the data ({cause}); set TMPDIR to another folder");
        Error::io(&std::env::temp_dir())(std::io::Error::new(cause.kind(), advice))
    }
}
