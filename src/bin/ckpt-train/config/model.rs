//! The `[model]` section.

use ckpt_train::{Error, Quantize, Result};
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::kinds::KindSpec;
use super::limits;
use super::model_key::ModelKey;
use super::settings::Settings;
use super::value::{choice, list, path_or, text, whole};

/// `[model]`. It is saved with the keys of every kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct ModelConfig {
    pub(crate) kind: KindSpec,
    pub(crate) classes: Option<usize>,
    /// An absolute path, or `hf:owner/name`.
    pub(crate) weights: Option<String>,
    /// Prefixes of the names of parameters that do not train.
    pub(crate) freeze: Vec<String>,
    #[serde(flatten)]
    declared: Declared,
    /// After the keys of format 1, which keep their order.
    pub(crate) quantize: Quantize,
}

/// The value of each key that a kind declares, in the order that checkpoints have them.
#[derive(Clone, Debug, PartialEq)]
struct Declared(Vec<(&'static str, Value)>);

impl Serialize for Declared {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl ModelConfig {
    pub(super) fn read(settings: &Settings, kinds: &[KindSpec]) -> Result<Self> {
        let missing = || {
            settings.blame(
                &[],
                "model.kind is missing, and no weights tell it; `ckpt-train init` prints a whole config",
            )
        };
        let kind = settings.get("model.kind", |given| KindSpec::read(given, kinds))?.ok_or_else(missing)?;
        let classes = settings.get("model.classes", whole(1..=limits::CLASSES))?;
        let weights = settings.get("model.weights", path_or("hf:"))?;
        let freeze = settings.get("model.freeze", list(text))?.unwrap_or_default();
        let quantize = settings.get("model.quantize", choice)?.unwrap_or_default();
        let mut declared = Vec::new();
        for first in KindSpec::all_keys(kinds) {
            let key = kind.keys.iter().find(|own| own.name == first.name).unwrap_or(first);
            let value = settings.get(&format!("model.{}", key.name), |given| key.read(given))?;
            declared.push((key.name, value.unwrap_or_else(|| key.default())));
        }
        Ok(Self { kind, classes, weights, freeze, quantize, declared: Declared(declared) })
    }

    fn find(&self, name: &str) -> &Value {
        self.declared.0.iter().find(|entry| entry.0 == name).map_or(&Value::Null, |entry| &entry.1)
    }

    /// The value of one of [`KindSpec::keys`]. It fails only if the key was not declared as a `T`.
    pub(crate) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        T::deserialize(self.find(name)).map_err(|cause| Error::Model(format!("model.{name}: {cause}")))
    }

    /// What the user asked for. The sizes to build with are in the data's task.
    pub(crate) fn vocab(&self) -> Option<usize> {
        self.find(ModelKey::VOCAB.name).as_u64().map(|size| size as usize)
    }

    pub(crate) fn context(&self) -> Option<usize> {
        self.find(ModelKey::CONTEXT.name).as_u64().map(|size| size as usize)
    }

    /// Transformers' `config.json`: an absolute path, or `sample:NAME`.
    pub(crate) fn config(&self) -> Option<&str> {
        self.find(ModelKey::CONFIG.name).as_str()
    }

    /// An absolute path, or `sample:NAME`. Only a kind that declares the key has one.
    pub(super) fn chat_template(&self) -> Option<&str> {
        let name = ModelKey::CHAT_TEMPLATE.name;
        self.find(name).as_str().filter(|_| self.kind.keys.iter().any(|key| key.name == name))
    }

    pub(crate) fn set_config(&mut self, path: Option<String>) {
        if let Some((_, value)) = self.declared.0.iter_mut().find(|entry| entry.0 == ModelKey::CONFIG.name) {
            *value = path.into();
        }
    }
}
