//! What a run notes of each step: the metrics files in its folder, and the curves for its page.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::metrics::{Entry, Journal, LINES, Validation, each_entry};
use crate::report::Curves;
use crate::terminal::output::warn;
use crate::text::shown;

#[derive(Default)]
pub(crate) struct Log {
    journal: Option<Journal>,
    folder: PathBuf,
    pub curves: Curves,
}

fn plot(curves: &mut Curves, entry: &Entry) {
    curves.add(entry.step, entry.loss, entry.validation.and_then(|validation| validation.loss));
}

impl Log {
    /// Goes on from what `folder` has up to `step`.
    pub(crate) fn in_folder(folder: &Path, step: u64) -> Self {
        let mut log = Self { folder: folder.into(), ..Self::default() };
        match Journal::open(folder, step, |entry| plot(&mut log.curves, entry)) {
            Ok(journal) => log.journal = Some(journal),
            Err(cause) => log.give_up(&cause),
        }
        log
    }

    /// The curves of a run that is over, which changes nothing in its `folder`.
    pub(crate) fn read(folder: &Path, step: u64) -> Self {
        let mut log = Self::default();
        // A page can do without them.
        let _ = File::open(folder.join(LINES)).and_then(|lines| {
            each_entry(&lines, step, |entry, _| {
                plot(&mut log.curves, &entry);
                Ok(())
            })
        });
        log
    }

    /// Metrics are not worth a run.
    fn give_up(&mut self, cause: &std::io::Error) {
        warn(format_args!("{}: cannot write metrics: {cause}; going on without", shown(&self.folder)));
        self.journal = None;
    }

    fn write(&mut self, change: impl FnOnce(&mut Journal) -> std::io::Result<()>) {
        if let Some(Err(cause)) = self.journal.as_mut().map(change) {
            self.give_up(&cause);
        }
    }

    pub(crate) fn add(&mut self, entry: Entry) {
        plot(&mut self.curves, &entry);
        self.write(|journal| journal.add(entry));
    }

    pub(super) fn validated(&mut self, step: u64, validation: Validation) {
        self.curves.add(step, None, validation.loss);
        self.write(|journal| journal.validated(step, validation));
    }

    pub(crate) fn sync(&mut self) {
        self.write(Journal::sync);
    }
}
