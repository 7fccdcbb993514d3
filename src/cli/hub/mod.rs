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
use crate::checkpoint::{ARCHITECTURE, COMPANIONS, INDEX, MODEL, TOKENIZER, shard_names};

/// The files that weights may start from, the best first.
const WEIGHTS: [&str; 4] = [MODEL, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"];
/// The companions that change how a model is used. The others only repeat `tokenizer.json`.
const SETTINGS: [&str; 3] = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];
/// How long to wait for a file that the run can do without.
const BRIEFLY: Duration = Duration::from_secs(2);

/// Where the weights that a config names lie on this machine, after downloading them if need be.
pub(super) fn local(weights: &str) -> Result<PathBuf> {
    let Some(mut snapshot) = Snapshot::named(weights)? else { return Ok(weights.into()) };
    let cached = WEIGHTS.into_iter().filter(|file| matches!(snapshot.cached(file), Known::Present(_)));
    let files: Vec<&str> = cached.chain(WEIGHTS).collect();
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
