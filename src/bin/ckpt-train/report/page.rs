//! `--report`

use std::io::Write;
use std::path::Path;

use ckpt_train::Result;

use super::{Heading, Run, Subject};
use crate::args::Flags;
use crate::report;
use crate::report::destination::Destination;

pub(crate) struct Page {
    file: Destination,
    command: &'static str,
    config: String,
    /// One of `compare`'s runs writes only its own part, for `compare` to put in its page.
    partial: bool,
}

impl Page {
    /// `None` if no page is asked for.
    pub(crate) fn open(command: &'static str, config: &Path, flags: &Flags) -> Result<Option<Self>> {
        let file = Destination::open("--report", flags.report.as_deref(), &[config])?;
        let config = config.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(file.map(|file| Self { file, command, config, partial: flags.compared }))
    }

    pub(crate) fn write(
        &self,
        subject: Subject,
        notes: Vec<String>,
        results: serde_json::Value,
        run: &Run,
    ) -> Result<()> {
        self.write_runs(subject, notes, results, |out| run.write(out))
    }

    pub(crate) fn write_runs(
        &self,
        subject: Subject,
        notes: Vec<String>,
        results: serde_json::Value,
        runs: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
    ) -> Result<()> {
        if self.partial {
            return self.file.fill(runs);
        }
        let heading = Heading { command: self.command, subject, config: self.config.clone(), notes, results };
        self.file.fill(|out| report::write(out, &heading, runs)).map(|()| self.file.announce())
    }
}
