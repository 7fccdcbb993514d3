//! How a kind of model declares a key of `[model]`: its name, the values that it takes, and its default.

use serde_json::Value;

use super::limits;
use super::value::{Given, fraction, one_of, path_or, whole};

#[derive(Debug)]
pub(crate) struct ModelKey {
    /// Without `model.`.
    pub(super) name: &'static str,
    values: Values,
}

#[derive(Debug)]
enum Values {
    Whole { least: usize, most: usize, default: Option<usize> },
    Fraction { default: f64 },
    Word { words: &'static [&'static str] },
    Path { scheme: &'static str },
}

impl ModelKey {
    /// The size of vocabulary that the user asks for. The data reads it.
    pub(crate) const VOCAB: Self =
        Self { name: "vocab", values: Values::Whole { least: 3, most: limits::VOCAB, default: None } };
    /// Where Transformers' `config.json` lies.
    pub(crate) const CONFIG: Self = Self { name: "config", values: Values::Path { scheme: "sample:" } };
    /// A chat template to use instead of the model's own.
    pub(crate) const CHAT_TEMPLATE: Self =
        Self { name: "chat_template", values: Values::Path { scheme: "sample:" } };

    /// How many positions a language model is to have, in place of its own.
    pub(crate) const CONTEXT: Self = Self {
        name: "context",
        values: Values::Whole { least: 1, most: limits::SEQUENCE_LENGTH, default: None },
    };

    /// A whole number from 1 to `most`.
    pub(crate) const fn size(name: &'static str, default: usize, most: usize) -> Self {
        Self { name, values: Values::Whole { least: 1, most, default: Some(default) } }
    }

    /// A number that is at least 0 and below 1.
    pub(crate) const fn fraction(name: &'static str, default: f64) -> Self {
        Self { name, values: Values::Fraction { default } }
    }

    /// One of `words`. The first is the default.
    pub(crate) const fn word(name: &'static str, words: &'static [&'static str]) -> Self {
        Self { name, values: Values::Word { words } }
    }

    /// The value as a checkpoint saves it, or the words for what was expected.
    pub(super) fn read(&self, given: &Given) -> Result<Value, String> {
        Ok(match self.values {
            Values::Whole { least, most, .. } => whole(least..=most)(given)?.into(),
            Values::Fraction { .. } => fraction(given)?.into(),
            Values::Word { words } => words[one_of(given, words)?].into(),
            Values::Path { scheme } => path_or(scheme)(given)?.into(),
        })
    }

    /// Null if there is none.
    pub(super) fn default(&self) -> Value {
        match self.values {
            Values::Whole { default, .. } => default.into(),
            Values::Fraction { default } => default.into(),
            Values::Word { words } => words.first().copied().into(),
            Values::Path { .. } => Value::Null,
        }
    }
}
