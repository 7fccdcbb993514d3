//! Finds stored runs and reads their configs, before any folder is claimed.

use std::path::{Path, PathBuf};

use ckpt_train::checkpoint::{Checkpoint, STATE};
use serde::Deserialize;
use serde_json::Value;

use crate::args::Flags;
use crate::config::{Architecture, CheckpointConfig, Config, Example, PREPROCESSOR, Preprocessing};
use crate::tasks;

/// Where runs go that name no folder.
const DEFAULT_ROOT: &str = "checkpoints";

/// The part of `checkpoint.json` that says whose run it is.
#[derive(Deserialize)]
struct Owner {
    /// The config file's stem.
    name: String,
    config: Value,
}

fn newest(run: &Path) -> Option<(Checkpoint, Owner)> {
    let checkpoint = Checkpoint::find(run, &[STATE], drop).ok()?;
    let owner = checkpoint.state().ok()?;
    Some((checkpoint, owner))
}

/// A ViT's run leaves to its saved preprocessor what its `config` does not say.
pub(crate) fn complete_from(checkpoint: &Checkpoint, config: &mut Config) {
    if config.model.kind.example == Example::Image {
        let json = checkpoint.json(PREPROCESSOR).ok();
        let own = json.and_then(|json| Preprocessing::from_preprocessor(Architecture(&json)).ok());
        config.data.settle_preprocessing(own);
    }
}

/// The config of a checkpoint or a run, unless it is damaged or the library saved it.
pub(crate) fn saved_config(run: &Path) -> Option<Config> {
    let (checkpoint, owner) = newest(run)?;
    let mut config = Config::from_saved(owner.config, &tasks::specs()).ok()?;
    complete_from(&checkpoint, &mut config);
    Some(config)
}

/// The config of the run that `flags` resume. `path` is that of the file. Any fault is reported once the run starts.
pub(crate) fn to_be_resumed(config: &CheckpointConfig, path: &Path, flags: &Flags) -> Option<Config> {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let own = flags.resume.then(|| config.dir.clone().or_else(|| latest(&name))).flatten();
    own.iter().chain(&flags.resume_from).find_map(|run| saved_config(run))
}

/// The default folder of a config's first run, of its second, and so on.
pub(crate) fn numbered(name: &str, number: u64) -> PathBuf {
    Path::new(DEFAULT_ROOT).join(if number == 1 { name.into() } else { format!("{name}-{number}") })
}

/// The default folder that this config wrote in last.
pub(crate) fn latest(name: &str) -> Option<PathBuf> {
    let folders = Path::new(DEFAULT_ROOT).read_dir().ok()?.flatten().filter_map(|entry| {
        let number = match entry.file_name().to_str()?.strip_prefix(name)? {
            "" => 1,
            rest => rest.strip_prefix('-')?.parse().ok()?,
        };
        let path = numbered(name, number);
        // `run-2` may be the second run of `run.toml`, or the first of `run-2.toml`.
        let written = path.metadata().and_then(|about| about.modified()).ok()?;
        newest(&path).is_none_or(|(_, owner)| owner.name == name).then_some((written, number, path))
    });
    folders.max().map(|(_, _, path)| path)
}
