//! The names of a run's checkpoints.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub(super) fn step_name(step: u64) -> String {
    format!("step-{step:08}")
}

/// The step and the folder of each checkpoint in a run's folder, oldest first, whole or not.
pub fn saved_steps(run: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let entries = match run.read_dir() {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        other => other.map_err(Error::io(run))?,
    };
    let mut steps = Vec::new();
    for entry in entries {
        let entry = entry.map_err(Error::io(run))?;
        let step = entry.file_name().to_str().and_then(|name| name.strip_prefix("step-")?.parse().ok());
        let Some(step) = step.filter(|&step| entry.file_name() == *step_name(step)) else { continue };
        // By the listing's own word first: a run that is training may have deleted the folder since, and
        // leaving it out could make the run look empty.
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) || entry.path().is_dir() {
            steps.push((step, entry.path()));
        }
    }
    steps.sort();
    Ok(steps)
}
