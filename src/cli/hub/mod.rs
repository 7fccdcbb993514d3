//! Models from the Hugging Face Hub. The cache comes first, so a run that has started once needs no network.

mod cache;
#[cfg(feature = "hub")]
mod client;
mod snapshot;

use std::path::PathBuf;
use std::time::Duration;

use self::cache::Known;
use self::snapshot::Snapshot;
use super::output::note;
use crate::Result;
use crate::checkpoint::{ARCHITECTURE, COMPANIONS, TOKENIZER, USUAL_FILES, shard_names};

/// The companions that change how a model is used. The others only repeat `tokenizer.json`.
const SETTINGS: [&str; 3] = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];
/// How long to wait for a file that the run can do without.
const BRIEFLY: Duration = Duration::from_secs(2);

/// Where the weights that a config names lie on this machine, after downloading them if need be.
pub(super) fn local(weights: &str) -> Result<PathBuf> {
    let Some(mut snapshot) = Snapshot::named(weights)? else { return Ok(weights.into()) };
    let cached = USUAL_FILES.into_iter().filter(|file| matches!(snapshot.cached(file), Known::Present(_)));
    let files: Vec<&str> = cached.chain(USUAL_FILES).collect();
    for file in files {
        let Some(path) = snapshot.get(file)? else { continue };
        if file.ends_with(".json") {
            for shard in shard_names(&path)? {
                snapshot.get(&shard)?.ok_or_else(|| snapshot.lacks(&shard))?;
            }
        }
        return Ok(path);
    }
    Err(snapshot.lacks("model.safetensors or pytorch_model.bin"))
}

/// As [`local`], but `None` if that would take a download.
pub(super) fn without_download(weights: &str) -> Result<Option<PathBuf>> {
    let Some(snapshot) = Snapshot::named(weights)? else { return Ok(Some(weights.into())) };
    let cached = |file: &str| match snapshot.cached(file) {
        Known::Present(path) => Some(path),
        _ => None,
    };
    let Some(path) = USUAL_FILES.into_iter().find_map(cached) else { return Ok(None) };
    let is_index = path.extension().is_some_and(|end| end == "json");
    let is_whole = !is_index || shard_names(&path)?.iter().all(|shard| cached(shard).is_some());
    Ok(is_whole.then_some(path))
}

/// Fetches a language model's `config.json` and its tokenizer, and gives the former's path. `None` for local weights.
pub(super) fn architecture(weights: &str) -> Result<Option<String>> {
    let Some(mut snapshot) = Snapshot::named(weights)? else { return Ok(None) };
    let path = snapshot.get(ARCHITECTURE)?.ok_or_else(|| snapshot.lacks(ARCHITECTURE))?;
    if snapshot.cached(TOKENIZER) == Known::Nothing {
        // The tokenizer comes last, so that a cache that has it has the rest.
        for file in COMPANIONS.into_iter().filter(|&file| file != TOKENIZER).chain([TOKENIZER]) {
            snapshot.get(file)?;
        }
    }
    // Another program may have cached only some of the files.
    snapshot.patience = BRIEFLY;
    if let Err(cause) = SETTINGS.into_iter().try_for_each(|file| snapshot.get(file).map(drop)) {
        let unknown: Vec<_> =
            SETTINGS.into_iter().filter(|file| snapshot.cached(file) == Known::Nothing).collect();
        note(format_args!(
            "note: going on without {}, which the model may have: {cause}",
            unknown.join(", ")
        ));
    }
    Ok(Some(path.to_string_lossy().into()))
}
