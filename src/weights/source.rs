//! From the path that a user names to the file of weights behind it.

use std::path::{Path, PathBuf};

use super::stored::StoredTensors;
use crate::checkpoint::{ADAPTER_MODEL, Checkpoint, INDEX, MODEL};
use crate::{Error, Result};

/// What Transformers calls a folder's weights, the best first.
pub const USUAL_FILES: [&str; 4] = [MODEL, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"];
const EXTENSIONS: [&str; 5] = ["safetensors", "pth", "pt", "bin", "ckpt"];

/// An open file of weights, of which only the list of tensors has been read.
#[derive(Debug)]
pub(crate) struct WeightsFile {
    pub tensors: StoredTensors,
    /// Of what was passed over on the way to its tensors.
    pub(super) notices: Vec<String>,
    /// Held so that a run which is still training does not delete it meanwhile.
    pub(crate) checkpoint: Option<Checkpoint>,
}

impl WeightsFile {
    /// `path` is a file, a folder that holds one, a checkpoint or a run.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let mut notices = Vec::new();
        let mut checkpoint = None;
        let file = if Checkpoint::is_named_by(path)? {
            checkpoint.insert(Checkpoint::find(path, &[MODEL], |notice| notices.push(notice))?).weights_path()
        } else if path.is_dir() {
            file_in(path)?
        } else {
            let real = path.canonicalize().ok().filter(|file| file.ends_with(MODEL));
            let folder = real.as_deref().and_then(Path::parent).filter(|folder| Checkpoint::is_at(folder));
            checkpoint = folder.and_then(|folder| Checkpoint::find(folder, &[], drop).ok());
            path.into()
        };
        if file.ends_with(ADAPTER_MODEL) {
            let advice = "name the model that it adapts as the weights, and this in lora.weights";
            return Err(Error::in_file(path, format!("this is a LoRA adapter, not a whole model; {advice}")));
        }
        let tensors = StoredTensors::open(&file)?;
        Ok(Self { tensors, notices, checkpoint })
    }

    /// A name that will always mean these very weights, which were opened as `given`. A run gives way to its step,
    /// and a revision on the Hub to its commit.
    pub(super) fn lasting_name(&self, given: &str) -> String {
        if let Some(folder) = self.checkpoint.as_ref().and_then(|saved| saved.path().canonicalize().ok()) {
            return folder.to_string_lossy().into();
        }
        // The Hub's cache names a snapshot's folder after its commit.
        let commit =
            self.tensors.path().parent().and_then(Path::file_name).filter(|_| given.starts_with("hf:"));
        let model = given.split_once('@').map_or(given, |(model, _)| model);
        commit.map_or(given.into(), |commit| format!("{model}@{}", commit.display()))
    }

    /// Tensors that the program holds, by name.
    pub(super) fn in_memory(tensors: &[(String, candle_core::Tensor)]) -> Self {
        Self { tensors: StoredTensors::in_memory(tensors), notices: Vec::new(), checkpoint: None }
    }
}

/// The file of weights in a folder that is no checkpoint.
fn file_in(path: &Path) -> Result<PathBuf> {
    if let Some(file) = USUAL_FILES.iter().map(|name| path.join(name)).find(|file| file.is_file()) {
        return Ok(file);
    }
    let entries = path.read_dir().map_err(|cause| Error::in_file(path, cause))?.flatten();
    let is_weights =
        |file: &PathBuf| file.extension().is_some_and(|end| EXTENSIONS.iter().any(|known| end == *known));
    let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(is_weights).collect();
    match files.len() {
        1 => Ok(files.remove(0)),
        0 => Err(Error::in_file(path, "this folder holds no .safetensors, .pth, .pt, .bin or .ckpt file")),
        count => Err(Error::in_file(path, format!("this folder holds {count} files of weights; name one"))),
    }
}
