//! LoRA adapters, as PEFT stores them.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::matching::Matched;
use super::recognise::quoted;
use super::stored::StoredTensors;
use super::token_indices::TokenIndices;
use crate::checkpoint::{
    ADAPTER_CONFIG, ADAPTER_MODEL, Checkpoint, Digest, MODEL, pins, run_of_best, saved_steps,
};
use crate::params::{Declaration, HALVES, Parameter, Role, Store, Usage, ends_in, modules_of, peft_name};
use crate::{Error, Lora, Parameters, Result};

/// What PEFT puts before a model's own names.
pub(super) const PREFIX: &str = "base_model.model.";
const MOST_CONFIG_BYTES: u64 = 1 << 20;

/// The keys of an adapter's config that are read, or that change nothing once its tensors exist.
const UNDERSTOOD: &str = "r lora_alpha lora_dropout use_rslora modules_to_save peft_type bias init_lora_weights \
    target_modules exclude_modules layers_to_transform layers_pattern task_type auto_mapping peft_version \
    base_model_name_or_path revision inference_mode megatron_core qalora_group_size eva_config runtime_config \
    trainable_token_indices";

/// What people call the variants that a key turns on.
const VARIANTS: [(&str, &str); 6] = [
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
    ("loftq_config", "LoftQ"),
    ("alora_invocation_tokens", "aLoRA"),
    ("rank_pattern", "a rank for each layer"),
    ("alpha_pattern", "an alpha for each layer"),
];

/// Tells the frozen weights that an adapter was trained on from any others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FrozenWeights {
    /// Where they were. With none, they were drawn from the seed.
    pub source: Option<String>,
    /// Of their stored bytes, in the model's order.
    pub bytes: u64,
    /// Of the same bytes.
    pub crc32: u32,
    /// The checkpoint that they were read from. Holding it keeps it until an adapter is saved and pins it.
    #[serde(skip)]
    checkpoint: Option<Checkpoint>,
}

impl FrozenWeights {
    /// Those with this `digest`, from the `weights` that the user called `name`.
    pub(crate) fn new(digest: Digest, weights: Option<&Matched>, name: Option<&str>) -> Self {
        let opened = weights.map(|weights| &weights.source);
        Self {
            source: name.map(|name| opened.map_or(name.into(), |source| source.lasting_name(name))),
            bytes: digest.bytes,
            crc32: digest.crc,
            checkpoint: opened.and_then(|source| source.checkpoint.clone()),
        }
    }

    /// Their step, if `run` or `RUN/best` names a run that has it, wherever that run lies now.
    pub fn step_in(&self, run: &Path) -> Option<PathBuf> {
        let step = Path::new(self.source.as_ref()?).file_name()?;
        let steps = saved_steps(run_of_best(run).unwrap_or(run)).ok()?;
        steps.into_iter().map(|(_, folder)| folder).find(|folder| folder.ends_with(step))
    }

    /// Keeps their run from deleting them, for the sake of the adapters in `folder`.
    pub(crate) fn pin(&self, folder: &Path) -> Result<()> {
        self.checkpoint.as_ref().map_or(Ok(()), |base| pins::add(base.path(), folder))
    }
}

/// An adapter whose config has been checked, and of whose tensors only the list has been read.
#[derive(Debug)]
pub(crate) struct AdapterFile {
    tensors: StoredTensors,
    /// By their [`plain_name`], their places in `tensors`.
    places: BTreeMap<String, usize>,
    config: Config,
    /// If it is a checkpoint's.
    pub frozen_weights: Option<FrozenWeights>,
    /// Held so that a run which is still training does not delete it meanwhile.
    pub checkpoint: Option<Checkpoint>,
}

/// With PEFT's defaults.
#[derive(Debug, Deserialize)]
#[serde(default)]
struct Config {
    r: usize,
    lora_alpha: f64,
    lora_dropout: f64,
    use_rslora: bool,
    modules_to_save: Option<Vec<String>>,
    task_type: Option<String>,
    trainable_token_indices: Option<TokenIndices>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            r: 8,
            lora_alpha: 8.0,
            lora_dropout: 0.0,
            use_rslora: false,
            modules_to_save: None,
            task_type: None,
            trainable_token_indices: None,
        }
    }
}

/// The first thing in an adapter's config that plain LoRA does not do.
fn unsupported(keys: &Map<String, Value>) -> Option<String> {
    let is_off = |value: &Value| [json!(null), json!(false), json!({}), json!([])].contains(value);
    for (key, value) in keys.iter().filter(|(_, value)| !is_off(value)) {
        let is_plain = match key.as_str() {
            "peft_type" => value == "LORA",
            "bias" => value == "none",
            // The others change the frozen weights too.
            "init_lora_weights" => {
                value == true || ["gaussian", "eva", "orthogonal"].iter().any(|way| value == way)
            }
            _ => UNDERSTOOD.split_whitespace().any(|known| known == key),
        };
        if !is_plain {
            let shown: String = value.to_string().chars().take(60).collect();
            let setting = format!("{} = {shown}", quoted(key));
            let variant = VARIANTS.iter().find(|variant| variant.0 == key);
            return Some(variant.map_or(setting.clone(), |variant| format!("{} ({setting})", variant.1)));
        }
    }
    None
}

fn read_config(path: &Path) -> Result<Config> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MOST_CONFIG_BYTES).read_to_end(&mut bytes))
        .map_err(|cause| Error::in_file(path, format!("cannot read this part of a PEFT adapter: {cause}")))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let keys: Map<String, Value> =
        serde_json::from_slice(text).map_err(|cause| Error::in_file(path, cause))?;
    if let Some(feature) = unsupported(&keys) {
        return Err(Error::in_file(
            path,
            format!("{feature} is not supported; only plain LoRA and rsLoRA are"),
        ));
    }
    Config::deserialize(Value::Object(keys)).map_err(|cause| Error::in_file(path, cause))
}

/// The [`peft_name`] of the parameter that a stored tensor is.
fn plain_name(stored: &str) -> String {
    let name = stored.strip_prefix(PREFIX).unwrap_or(stored);
    let name = name.replace(".base_layer.", ".").replace(".modules_to_save.default.", ".");
    peft_name(&name.replace(".lora_A.default.", ".lora_A.").replace(".lora_B.default.", ".lora_B."))
}

impl AdapterFile {
    /// `path` is an adapter's folder or a file in it, a checkpoint or a run.
    pub(crate) fn open(path: &Path, passed_over: impl FnMut(String)) -> Result<Self> {
        let is_folder = run_of_best(path).is_some()
            || path.metadata().map_err(|cause| Error::in_file(path, cause))?.is_dir();
        let folder: PathBuf = if is_folder { path.into() } else { path.with_file_name("").join(".") };
        if Checkpoint::is_named_by(&folder)? {
            return Self::of(&Checkpoint::find(&folder, &[MODEL], passed_over)?);
        }
        Self::read(&folder, None)
    }

    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Self> {
        if !checkpoint.is_adapter() {
            return Err(Error::in_file(
                checkpoint.path(),
                "this checkpoint holds a whole model, not a LoRA adapter",
            ));
        }
        Self::read(checkpoint.path(), Some(checkpoint.clone()))
    }

    fn read(folder: &Path, checkpoint: Option<Checkpoint>) -> Result<Self> {
        #[derive(Deserialize)]
        struct State {
            frozen_weights: FrozenWeights,
        }
        let config = read_config(&folder.join(ADAPTER_CONFIG))?;
        let pickled = Some(folder.join("adapter_model.bin")).filter(|file| file.is_file());
        let usual = folder.join(ADAPTER_MODEL);
        let tensors = StoredTensors::open(&pickled.filter(|_| !usual.is_file()).unwrap_or(usual))?;
        let places = tensors.all().iter().map(|stored| plain_name(&stored.name)).zip(0..).collect();
        let state = checkpoint.as_ref().map(Checkpoint::state::<State>).transpose()?;
        let frozen_weights = state.map(|state| state.frozen_weights);
        Ok(Self { tensors, places, config, frozen_weights, checkpoint })
    }

    /// PEFT's names for its parameters.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    pub(crate) fn has(&self, parameter: &str) -> bool {
        self.places.contains_key(&peft_name(parameter))
    }

    /// Fills `parameter` if this has it, and says whether it did.
    pub(crate) fn load(&self, store: &Store, parameter: Parameter) -> Result<bool> {
        let declared = &store.parameters[parameter];
        let Some(stored) =
            self.places.get(&peft_name(&declared.name)).map(|&place| &self.tensors.all()[place])
        else {
            return Ok(false);
        };
        match declared.role {
            Role::Counter => store.counter(parameter).set(self.tensors.count(Some(stored))?),
            _ => self.tensors.fill(stored, store.weight(parameter), None)?,
        }
        Ok(true)
    }

    /// `asked`, under what this adapter decides. Its targets are told by its tensors, whatever patterns chose them.
    pub(crate) fn settings(&self, asked: &Lora) -> Result<Lora> {
        let is_half = |name: &&str| HALVES.iter().any(|half| name.ends_with(half));
        if let Some(name) = self.names().find(|name| name.contains(".lora_") && !is_half(name)) {
            let cause = format!(
                "{} is not supported; only linear layers can be adapted, with A and B alone",
                quoted(name)
            );
            return Err(self.tensors.fault(cause));
        }
        let targets: Vec<String> =
            self.names().filter_map(|name| name.strip_suffix(HALVES[0])).map(Into::into).collect();
        if targets.is_empty() {
            return Err(self.tensors.fault("this file holds no `lora_A.weight`"));
        }
        let Config { r, lora_alpha, lora_dropout, use_rslora, task_type, .. } = &self.config;
        // The head of an adapter for another task can have the same name and shape as this one's.
        if let (Some(own), Some(wanted)) = (task_type, &asked.task_type)
            && ![wanted, "FEATURE_EXTRACTION"].contains(&own.as_str())
        {
            let cause =
                format!("this adapter's `task_type` is {}, but the model's is `{wanted}`", quoted(own));
            return Err(self
                .tensors
                .fault(format!("{cause}; start from an adapter for that task, or from none")));
        }
        let mut trained = asked.trained.clone();
        for module in self.names().filter(|name| !is_half(name)).filter_map(|name| self.saved_module(name)) {
            if !trained.iter().any(|ending| ends_in(module, ending)) {
                trained.push(module.into());
            }
        }
        let indices = &self.config.trainable_token_indices;
        Ok(Lora {
            rank: *r,
            alpha: *lora_alpha,
            dropout: asked.dropout.or(Some(*lora_dropout)),
            rank_stabilised: *use_rslora,
            targets,
            whole_names: true,
            trained,
            markers: asked.markers.clone(),
            token_rows: indices.iter().flat_map(|all| all.among(self.names())).collect(),
            weights: None,
            task_type: asked.task_type.clone().or_else(|| task_type.clone()),
        })
    }

    /// The module among `modules_to_save` that `parameter` lies in.
    fn saved_module<'a>(&self, parameter: &'a str) -> Option<&'a str> {
        let endings = self.config.modules_to_save.iter().flatten();
        modules_of(parameter).find(|module| endings.clone().any(|ending| module.ends_with(ending)))
    }

    /// PEFT trains a copy of each of `modules_to_save`, which parts a tied output layer from its embedding.
    fn check_keeps_ties(&self, parameters: &Parameters) -> Result<()> {
        let Some((_, tied)) = parameters.iter().find(|entry| is_tied(entry.1)) else { return Ok(()) };
        let is_parted = |name: &&str| *name == tied.name || *name == "lm_head.weight";
        let parted = self.names().filter(is_parted).find_map(|name| self.saved_module(name));
        // A checkpoint is ours, and was trained tied.
        parted.filter(|_| self.frozen_weights.is_none()).map_or(Ok(()), |module| {
            Err(self.tensors.fault(format!(
                "`modules_to_save` has {}, which unties this model's output layer from its embedding, and that is \
                 not supported; merge the adapter in PEFT, and name the result as the model's weights",
                quoted(module)
            )))
        })
    }

    /// Fails unless each of its tensors is a parameter's, and it has both halves of each adapter.
    pub(crate) fn check(&self, parameters: &Parameters) -> Result<()> {
        self.check_keeps_ties(parameters)?;
        let declared: BTreeMap<String, _> =
            parameters.iter().map(|entry| (peft_name(&entry.1.name), entry.1)).collect();
        for (name, &place) in &self.places {
            let stored = &self.tensors.all()[place];
            let fault = match declared.get(name) {
                None => format!("the model has no {}", quoted(name)),
                Some(declared) if declared.role == Role::Counter => continue,
                Some(Declaration { dims, .. }) if *dims != stored.shape => {
                    format!("{} is {:?} here, but {dims:?} in the model", quoted(name), stored.shape)
                }
                Some(_) => continue,
            };
            return Err(self.tensors.fault(format!("{fault}; is this another model's adapter?")));
        }
        let adapters = parameters.linears().filter_map(|weight| parameters[weight].adapter);
        match adapters.map(|adapter| parameters.name(adapter.up)).find(|name| !self.has(name)) {
            Some(name) => Err(self.tensors.fault(format!("`{name}` is missing"))),
            None => Ok(()),
        }
    }
}

/// Whether a weight is both an embedding and a linear layer's.
fn is_tied(declared: &Declaration) -> bool {
    [Usage::Lookup, Usage::Product].iter().all(|usage| declared.usages.contains(usage))
}

/// The `adapter_config.json` of the adapters that `lora` gave `parameters`, on top of the weights at `base`.
pub(crate) fn adapter_config(lora: &Lora, parameters: &Parameters, base: Option<&str>) -> Value {
    let [adapted, others] = [true, false].map(|adapted| -> Vec<String> {
        let weights = parameters.linears().filter(|&weight| parameters[weight].adapter.is_some() == adapted);
        weights.map(|weight| peft_name(parameters.layer_name(weight))).collect()
    });
    // PEFT would untie a tied weight that is listed. One that is only in the file is loaded in place.
    let unties = |ending: &str| {
        let mut tied = parameters.iter().filter(|entry| is_tied(entry.1));
        tied.any(|entry| modules_of(&entry.1.name).any(|module| module.ends_with(ending)))
    };
    let trained: Vec<String> =
        lora.trained.iter().filter(|ending| !unties(ending)).map(|ending| peft_name(ending)).collect();
    // Other programs expect endings such as `q_proj`, which will do if they choose no other layer.
    let mut endings: Vec<&str> = adapted.iter().filter_map(|name| name.rsplit('.').next()).collect();
    endings.sort_unstable();
    endings.dedup();
    let are_exact = !others.iter().any(|name| endings.iter().any(|ending| ends_in(name, ending)));
    let are_words = endings.iter().all(|ending| ending.parse::<usize>().is_err());
    let on_hub = base.and_then(|name| name.strip_prefix("hf:"));
    let (base, revision) = match on_hub.and_then(|name| name.split_once('@')) {
        Some((model, revision)) => (Some(model), Some(revision)),
        None => (on_hub.or(base), None),
    };
    json!({
        "peft_type": "LORA",
        "task_type": lora.task_type,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": if lora.alpha.fract() == 0.0 { json!(lora.alpha as u64) } else { json!(lora.alpha) },
        "lora_dropout": lora.dropout.unwrap_or(0.0),
        "use_rslora": lora.rank_stabilised,
        "target_modules": if are_exact && are_words { json!(endings) } else { json!(adapted) },
        "modules_to_save": (!trained.is_empty()).then_some(trained),
        "trainable_token_indices": TokenIndices::of(parameters),
        "bias": "none",
        "inference_mode": true,
    })
}
