//! The kinds of data, and what a config and its data are told about a kind of model.

use std::fmt;

use ckpt_train::Error;
use serde::{Deserialize, Serialize, Serializer};

use super::model_key::ModelKey;
use super::pretrained::Architecture;
use super::value::{Given, one_of};

/// The form that the examples come in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DataKind {
    Images,
    Idx,
    Pairs,
    Text,
    Chat,
    Labelled,
    Tensors,
    Synthetic,
}

impl DataKind {
    /// In tokens. A default `data.max_length` is more where the model or the data calls for it.
    pub(crate) fn usual_length(self, example: Example) -> usize {
        match example {
            _ if self == Self::Chat => 1024,
            Example::Labelled => 128,
            _ => 50,
        }
    }
}

impl fmt::Display for DataKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What one example is, whichever kind of data it is read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Example {
    /// An image and its class.
    Image,
    /// A source sequence and its target.
    Pair,
    /// A run of tokens, each to be predicted from those before.
    Text,
    /// A text and its class.
    Labelled,
}

impl Example {
    pub(crate) fn has_class(self) -> bool {
        matches!(self, Self::Image | Self::Labelled)
    }
}

/// One value of `model.kind`. The command has the list of them, and hands it to whatever reads a config.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KindSpec {
    pub name: &'static str,
    /// Its `[model]` keys, beside `kind`, `classes`, `weights` and `freeze`, which every kind has.
    pub keys: &'static [ModelKey],
    pub data_kinds: &'static [DataKind],
    pub example: Example,
    /// Whether it has batch norm, and so cannot train on a batch of one example.
    pub has_batch_norm: bool,
    /// Whether each row of a batch of `text` data goes on from the same row of the batch before.
    pub carries_state: bool,
    /// Present if a Transformers `config.json` describes the model. That file and the tokenizer's are then
    /// fetched with the weights, copied into each checkpoint, and read back from there.
    pub pretrained: Option<PretrainedSpec>,
}

/// The `config.json` files that a kind of model takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PretrainedSpec {
    /// Says what is wrong with one, if the model cannot be built from it.
    pub check: fn(Architecture) -> Result<(), String>,
    /// The values of `model_type` for which `predict` takes a Transformers folder as this kind.
    pub model_types: &'static [&'static str],
    /// What `model.config` calls the one inside the binary, such as `sample:NAME`.
    pub sample_name: &'static str,
    pub sample_json: &'static str,
    /// The name and the content of each file that goes with it.
    pub sample_companions: &'static [(&'static str, &'static str)],
}

impl KindSpec {
    /// The one of `kinds` that a user typed, or the words for what was expected.
    pub(crate) fn named(name: &str, kinds: &[Self]) -> Result<Self, String> {
        Self::read(&Given::typed(name), kinds)
    }

    pub(super) fn read(given: &Given, kinds: &[Self]) -> Result<Self, String> {
        let names: Vec<&str> = kinds.iter().map(|kind| kind.name).collect();
        one_of(given, &names).map(|place| kinds[place])
    }

    /// The refusal of a checkpoint whose examples this kind cannot take.
    pub(crate) fn other_checkpoint(self) -> Error {
        Error::Input(format!("the checkpoint was saved by another kind of model than {self}"))
    }

    /// The keys of all `kinds`, each as the first kind that has it declares it.
    pub(super) fn all_keys(kinds: &[Self]) -> Vec<&'static ModelKey> {
        let mut all: Vec<&ModelKey> = Vec::new();
        for key in kinds.iter().flat_map(|kind| kind.keys) {
            if all.iter().all(|known| known.name != key.name) {
                all.push(key);
            }
        }
        all
    }
}

impl PartialEq for KindSpec {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for KindSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl Serialize for KindSpec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}
