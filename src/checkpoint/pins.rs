//! Keeps a checkpoint that LoRA adapters were trained on: each adds its folder to a list inside the checkpoint.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::steps::saved_steps;
use super::{ADAPTER_CONFIG, PINS};
use crate::error::shown;
use crate::{Error, Result};

/// Tells the checkpoint `base` that the run or the adapter in `folder` needs it.
pub(crate) fn add(base: &Path, folder: &Path) -> Result<()> {
    let folder = folder.canonicalize().map_err(Error::io(folder))?;
    if listed(base).contains(&folder) {
        return Ok(());
    }
    let path = base.join(PINS);
    let write = || {
        let mut file = File::options().create(true).append(true).open(&path)?;
        file.write_all(format!("{}\n", folder.display()).as_bytes())?;
        file.sync_all()
    };
    match write() {
        // A base that this user cannot change is not theirs to keep.
        Err(cause) if matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
            Ok(())
        }
        other => other.map_err(Error::io(&path)),
    }
}

fn listed(base: &Path) -> Vec<PathBuf> {
    let bytes = std::fs::read(base.join(PINS)).unwrap_or_default();
    String::from_utf8_lossy(&bytes).lines().filter(|line| !line.is_empty()).map(PathBuf::from).collect()
}

/// The folders of the adapters that may need `base`. One that is gone counts, since it may only have moved.
pub fn adapters_of(base: &Path) -> Vec<PathBuf> {
    let mut folders = listed(base);
    folders.retain(|folder| !is_replaced(folder, base));
    folders
}

/// Whether `folder` now holds other models, of which none needs `base`.
fn is_replaced(folder: &Path, base: &Path) -> bool {
    let mut saved: Vec<PathBuf> =
        saved_steps(folder).unwrap_or_default().into_iter().map(|(_, path)| path).collect();
    saved.extend(folder.join(ADAPTER_CONFIG).exists().then(|| folder.into()));
    let names_base = |adapter: &PathBuf| {
        let config = std::fs::read(adapter.join(ADAPTER_CONFIG)).ok()?;
        let config: serde_json::Value = serde_json::from_slice(&config).ok()?;
        let named = Path::new(config["base_model_name_or_path"].as_str()?);
        Some(match named.canonicalize() {
            Ok(named) => named == base.canonicalize().ok()?,
            // The base's run has moved.
            Err(_) => named.file_name() == base.file_name(),
        })
    };
    !saved.is_empty() && !saved.iter().any(|adapter| names_base(adapter) == Some(true))
}

/// Fails if an adapter that is still in its place would lose `base`. `remedy` is another way to go on.
pub fn check_unpinned(base: &Path, remedy: &str) -> Result<()> {
    let Some(adapter) = adapters_of(base).into_iter().find(|folder| folder.exists()) else { return Ok(()) };
    let cause = format!(
        "the LoRA adapter in {} needs these weights, so they cannot be replaced; {remedy}, or delete {} to give \
         the adapter up",
        shown(adapter),
        shown(base.join(PINS))
    );
    Err(Error::in_file(base, cause))
}
