//! Finds stored runs and reads their configs, before any folder is claimed.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::args::Flags;
use super::tasks;
use crate::checkpoint::{Checkpoint, STATE};
use crate::config::{CheckpointConfig, Config};

/// Where runs go that name no folder.
const DEFAULT_ROOT: &str = "checkpoints";

/// The part of `checkpoint.json` that says whose run it is.
#[derive(Deserialize)]
struct Owner {
    /// The config file's stem.
    name: String,
    config: Value,
}

fn owner(run: &Path) -> Option<Owner> {
    Checkpoint::find(run, &[STATE], drop).ok()?.state().ok()
}

/// The config of a checkpoint or a run, unless it is damaged or the library saved it.
pub(super) fn saved_config(run: &Path) -> Option<Config> {
    Config::from_saved(owner(run)?.config, &tasks::specs()).ok()
}

/// The config of the run that `flags` resume. `path` is that of the file. Any fault is reported once the run starts.
pub(super) fn to_be_resumed(config: &CheckpointConfig, path: &Path, flags: &Flags) -> Option<Config> {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let own = flags.resume.then(|| config.dir.clone().or_else(|| latest(&name))).flatten();
    own.iter().chain(&flags.resume_from).find_map(|run| saved_config(run))
}

/// The default folder of a config's first run, of its second, and so on.
pub(super) fn numbered(name: &str, number: u64) -> PathBuf {
    Path::new(DEFAULT_ROOT).join(if number == 1 { name.into() } else { format!("{name}-{number}") })
}

/// The default folder that this config wrote in last.
pub(super) fn latest(name: &str) -> Option<PathBuf> {
    let folders = Path::new(DEFAULT_ROOT).read_dir().ok()?.flatten().filter_map(|entry| {
        let number = match entry.file_name().to_str()?.strip_prefix(name)? {
            "" => 1,
            rest => rest.strip_prefix('-')?.parse().ok()?,
        };
        let path = numbered(name, number);
        // `run-2` may be the second run of `run.toml`, or the first of `run-2.toml`.
        let owner = owner(&path);
        let written = path.metadata().and_then(|about| about.modified()).ok()?;
        owner.is_none_or(|owner| owner.name == name).then_some((written, number, path))
    });
    folders.max().map(|(_, _, path)| path)
}
