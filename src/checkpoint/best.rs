//! `RUN/best`: a name for the run's checkpoint with the lowest validation loss.
//!
//! Nothing on the disk has that name. So it cannot go stale or dangle, needs no links, and holds for every run.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::LATE_VALIDATION;

/// The run whose best checkpoint `path` names. A real folder or file called `best` is just that.
pub(crate) fn run_of_best(path: &Path) -> Option<&Path> {
    let is_name = path.file_name().is_some_and(|name| name == "best") && path.symlink_metadata().is_err();
    let run = path.parent().filter(|_| is_name)?;
    Some(if run.as_os_str().is_empty() { Path::new(".") } else { run })
}

/// The validation that was added to a checkpoint after it was saved. One that a kill cut short is none.
pub fn late_validation<T: DeserializeOwned>(checkpoint: &Path) -> Option<T> {
    let file = File::open(checkpoint.join(LATE_VALIDATION)).ok()?;
    serde_json::from_reader(file.take(4096)).ok()
}

#[derive(Deserialize)]
struct Validation {
    /// A NaN is `null`.
    loss: Option<f64>,
}

/// What ranking needs of `checkpoint.json`.
#[derive(Deserialize)]
pub(super) struct Validated {
    validation: Option<Validation>,
}

impl Validated {
    pub(crate) fn loss(self, checkpoint: &Path) -> Option<f64> {
        self.validation.or_else(|| late_validation(checkpoint))?.loss
    }
}
