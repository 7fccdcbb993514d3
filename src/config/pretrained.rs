//! The files that describe a Transformers model besides its weights: `config.json` and the tokenizer's.

use std::fs::File;
use std::io::{Read, Write};

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::architecture::Architecture;
use super::kinds::{KindSpec, PretrainedSpec};
use super::limits;
use super::model::ModelConfig;
use crate::checkpoint::{ARCHITECTURE, COMPANIONS, Checkpoint, Draft, GENERATION, TOKENIZER, saved_steps};
use crate::error::shown;
use crate::sys::file::FileExt;
use crate::text::excerpt;
use crate::{Error, Result};

pub(crate) struct Pretrained {
    /// Of `config.json`.
    pub path: PathBuf,
    /// What the user should hear of how the files were read.
    pub notices: Vec<String>,
    json: Value,
    /// Of `generation_config.json`, or null.
    generation: Value,
    /// Held open, since the folder may be a checkpoint that is deleted while this run goes on.
    companions: Vec<(&'static str, PathBuf, File)>,
}

/// The folder that stands for a file, a folder or a run. A run's checkpoint is added to `held`, so that it
/// is not deleted while its files are being opened.
fn folder_of(path: &Path, held: &mut Vec<Checkpoint>) -> Result<PathBuf> {
    if !path.is_dir() {
        path.metadata().map_err(|cause| Error::in_file(path, cause))?;
        return Ok(path.parent().unwrap_or(path).into());
    }
    if saved_steps(path)?.is_empty() {
        return Ok(path.into());
    }
    let newest = Checkpoint::find(path, &[], drop)?;
    let folder = newest.path().into();
    held.push(newest);
    Ok(folder)
}

fn read_architecture(path: &Path, kind: KindSpec) -> Result<Value> {
    let advice =
        format!("{kind} needs Transformers' config.json, beside the weights or named by model.config");
    if !path.is_file() {
        let advice = match path.with_file_name("adapter_config.json").is_file() {
            true => {
                "the folder seems to hold a LoRA adapter, and not a whole model; merge it into its base model first"
            }
            false => &advice,
        };
        return Err(Error::in_file(path, format!("there is no such file; {advice}")));
    }
    read_json(path).map_err(|cause| Error::in_file(path, format!("{cause}; {advice}")))
}

fn read_json(path: &Path) -> std::io::Result<Value> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limits::CONFIG_BYTES).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))?)
}

impl Pretrained {
    /// `None` for a kind of model that no `config.json` describes.
    pub(crate) fn of(model: &ModelConfig) -> Result<Option<Self>> {
        model.kind.pretrained.map(|spec| Self::open(model, spec)).transpose()
    }

    /// Each companion is taken from beside `config.json`, or else from beside local weights.
    fn open(model: &ModelConfig, spec: PretrainedSpec) -> Result<Self> {
        let kind = model.kind;
        let weights = model.weights.as_deref().filter(|name| !name.starts_with("hf:")).map(Path::new);
        let mut held = Vec::new();
        let path = match (model.config().map(Path::new), weights) {
            (Some(named), _) if !named.is_dir() => named.into(),
            (Some(place), _) | (None, Some(place)) => folder_of(place, &mut held)?.join(ARCHITECTURE),
            (None, None) => return Err(Error::Input(format!("{kind} needs model.weights or model.config"))),
        };
        let json = match path.to_str().filter(|name| name.starts_with("sample:")) {
            None => read_architecture(&path, kind)?,
            Some(name) if name == spec.sample_name => {
                serde_json::from_str(spec.sample_json).map_err(|cause| Error::in_file(&path, cause))?
            }
            Some(other) => {
                return Err(Error::Input(format!(
                    "{}: the only built-in architecture is {}",
                    excerpt(other),
                    spec.sample_name
                )));
            }
        };
        (spec.check)(Architecture(&json)).map_err(|cause| Error::in_file(&path, cause))?;

        let own = path.parent().filter(|_| path.is_absolute()).map(PathBuf::from);
        let folders: Vec<PathBuf> =
            own.into_iter().chain(weights.and_then(|place| folder_of(place, &mut held).ok())).collect();
        let mut companions = Vec::new();
        for name in COMPANIONS {
            if let Some(path) = folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file()) {
                let file = File::open(&path).map_err(|cause| Error::in_file(&path, cause))?;
                companions.push((name, path, file));
            }
        }
        let mut notices = Vec::new();
        let mut generation = Value::Null;
        if let Some((_, path, _)) = companions.iter().find(|file| file.0 == GENERATION) {
            match read_json(path) {
                Ok(json) => generation = json,
                Err(cause) => notices.push(format!(
                    "{}: {cause}; only the end ids of {ARCHITECTURE} will stop a text",
                    shown(path)
                )),
            }
        }
        Ok(Self { path, notices, json, generation, companions })
    }

    pub(crate) fn architecture(&self) -> Architecture<'_> {
        Architecture(&self.json)
    }

    /// The rows of the embedding, if the model reads tokens.
    pub(crate) fn vocab(&self) -> Option<usize> {
        self.json["vocab_size"].as_u64().map(|size| size as usize)
    }

    pub(crate) fn tokenizer(&self) -> Option<&Path> {
        self.tokenizer_file().map(|(path, _)| path)
    }

    /// The path of `tokenizer.json`, and the file as it was when the run started.
    pub(crate) fn tokenizer_file(&self) -> Option<(&Path, &File)> {
        let (_, path, file) = self.companions.iter().find(|file| file.0 == TOKENIZER)?;
        Some((path, file))
    }

    /// The ids that end a text, by either file.
    pub(crate) fn end_ids(&self) -> Vec<u32> {
        [&self.json, &self.generation].map(|json| Architecture(json).ids("eos_token_id")).concat()
    }

    /// The id that starts one.
    pub(crate) fn start_id(&self) -> Option<u32> {
        [&self.json, &self.generation]
            .iter()
            .find_map(|json| Architecture(json).ids("bos_token_id").first().copied())
    }

    /// Adds what Transformers needs, beside the weights, to load a checkpoint. `changes` are to `config.json`.
    pub(crate) fn save(&self, draft: &mut Draft, changes: Vec<(&str, Value)>) -> Result<()> {
        let mut json = self.json.clone();
        for (key, value) in changes {
            json[key] = value;
        }
        // Transformers loads in the type that this names, and 16 bits would round small updates away.
        for key in ["torch_dtype", "dtype"] {
            json.get_mut(key).into_iter().for_each(|dtype| *dtype = "float32".into());
        }
        draft.add_json(ARCHITECTURE, &json)?;
        self.companions.iter().try_for_each(|(name, source, file)| {
            draft.add(name, |out: &mut dyn Write, path| {
                let mut buffer = vec![0; 64 << 10];
                let mut offset = 0;
                while let count @ 1.. = file.read_at(&mut buffer, offset).map_err(Error::io(source))? {
                    out.write_all(&buffer[..count]).map_err(Error::io(path))?;
                    offset += count as u64;
                }
                Ok(())
            })
        })
    }
}
