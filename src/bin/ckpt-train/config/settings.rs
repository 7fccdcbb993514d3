//! Settings as they were written: each dotted key with its value and the place it came from.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use ckpt_train::{Error, Result};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::Value;
use toml::de::{DeTable, DeValue};

use super::keys::Keys;
use super::limits;
use super::value::Given;
use crate::text::{self, excerpt, on_line};

/// Keys that exclude each other. An override of one displaces the file's value of the other.
const RIVALS: [[&str; 2]; 2] =
    [["train.steps", "train.epochs"], ["data.validation", "data.validation_fraction"]];

/// Where a value came from. Later ones compare as greater.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SetBy {
    /// A stored run, or the files that the config names.
    Saved,
    Line(u64),
    Override {
        position: usize,
        text: String,
    },
}

#[derive(Debug)]
struct Setting {
    given: Given,
    set_by: SetBy,
}

/// Why a key has no effect.
pub(crate) struct NoEffect {
    /// The key whose value makes it so.
    pub(super) cause: &'static str,
    /// The end of the sentence "KEY has no effect ...".
    pub(super) reason: String,
}

/// Holds known keys only.
#[derive(Debug)]
pub(super) struct Settings {
    /// What messages call the config.
    name: PathBuf,
    known: Keys,
    by_key: BTreeMap<String, Setting>,
}

impl Settings {
    pub(super) fn from_file(path: &Path, known: Keys) -> Result<Self> {
        let bytes = limits::read_start(path)
            .map_err(|cause| Error::in_file(path, format!("cannot read the config: {cause}")))?;
        if bytes.len() as u64 > limits::CONFIG_BYTES {
            let cause =
                format!("this is too large for a config: the limit is {} bytes", limits::CONFIG_BYTES);
            return Err(Error::in_file(path, cause));
        }
        let text = text::decode(path, &bytes)?;
        let table = DeTable::parse(&text).map_err(|error| syntax_error(path, &text, &error))?;
        let mut settings = Self { name: path.to_owned(), known, by_key: BTreeMap::new() };
        settings.add_table("", table.into_inner(), &text)?;
        Ok(settings)
    }

    fn add_table(&mut self, prefix: &str, table: DeTable<'_>, text: &str) -> Result<()> {
        let mut items: Vec<_> = table.into_iter().collect();
        items.sort_by_key(|(name, _)| name.span().start);
        for (name, value) in items {
            let key = format!("{prefix}{}", name.get_ref());
            let set_by = SetBy::Line(line_at(text, name.span().start));
            match value.get_ref() {
                DeValue::Table(inner) if self.known.sections().contains(&key.as_str()) => {
                    self.add_table(&format!("{key}."), inner.clone(), text)?;
                }
                _ => {
                    let value = Value::deserialize(value.into_deserializer())
                        .map_err(|error| self.fault(&set_by, format!("{key}: {}", error.message())))?;
                    let folder = self.name.parent().map(Path::to_owned).unwrap_or_default();
                    self.insert(key, Given { value, bare: None, folder }, set_by)?;
                }
            }
        }
        Ok(())
    }

    /// From the JSON that a [`Config`](super::Config) serialises to, where null means absent.
    pub(super) fn from_saved(saved: &serde_json::Value, known: Keys) -> Result<Self> {
        let keys = known.all();
        let mut settings = Self { name: "the saved config".into(), known, by_key: BTreeMap::new() };
        settings.add_saved(saved, &keys)?;
        Ok(settings)
    }

    /// Sets each of `keys` that such JSON has.
    pub(super) fn add_saved(&mut self, saved: &serde_json::Value, keys: &[impl AsRef<str>]) -> Result<()> {
        for key in keys.iter().map(AsRef::as_ref) {
            let pointer = format!("/{}", key.replace('.', "/"));
            if let Some(value) = saved.pointer(&pointer).filter(|value| !value.is_null()) {
                let value = Value::deserialize(value)
                    .map_err(|cause| self.fault(&SetBy::Saved, format!("{key}: {cause}")))?;
                self.assume(key, value)?;
            }
        }
        Ok(())
    }

    /// Sets a key that the user has not written.
    pub(super) fn assume(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let given = Given { value: value.into(), bare: None, folder: PathBuf::new() };
        self.insert(key.into(), given, SetBy::Saved)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.by_key.contains_key(key)
    }

    /// Refuses a key that the user wrote and that has no effect. One that turns something off does no harm, and any
    /// gives way to a later override, as a momentum does to `--set optimizer.kind=adamw`.
    pub(super) fn refuse_idle_keys(&self, why_idle: impl Fn(&str) -> Option<NoEffect>) -> Result<()> {
        let overrides = |key: &str, earlier: &SetBy| {
            self.by_key
                .get(key)
                .is_some_and(|it| matches!(it.set_by, SetBy::Override { .. }) && it.set_by > *earlier)
        };
        for (key, Setting { given, set_by }) in &self.by_key {
            if let Some(NoEffect { cause, reason }) = why_idle(key)
                && *set_by != SetBy::Saved
                && !given.is_off()
                && !overrides(cause, set_by)
            {
                return Err(self.fault(set_by, format!("{key} has no effect {reason}; remove it")));
            }
        }
        Ok(())
    }

    /// Applies `KEY=VALUE` texts. An empty value takes the key back to its default.
    pub(super) fn overridden(mut self, overrides: &[String]) -> Result<Self> {
        for (position, text) in overrides.iter().enumerate() {
            let set_by = SetBy::Override { position, text: excerpt(text) };
            let Some((key, value)) = text.split_once('=') else {
                return Err(self.fault(&set_by, "expected KEY=VALUE, such as data.batch_size=32"));
            };
            let key = key.trim();
            let value = value.trim();
            self.insert(key.to_owned(), Given::typed(value), set_by)?;
            if value.is_empty() {
                self.by_key.remove(key);
            } else if let Some(rivals) = RIVALS.iter().find(|rivals| rivals.contains(&key)) {
                self.by_key.retain(|key, setting| {
                    !rivals.contains(&key.as_str()) || matches!(setting.set_by, SetBy::Override { .. })
                });
            }
        }
        for rivals @ [one, other] in RIVALS {
            if rivals.iter().all(|key| self.by_key.contains_key(*key)) {
                return Err(self.blame(&rivals, format!("{one} and {other} are both set; keep one of them")));
            }
        }
        Ok(self)
    }

    fn insert(&mut self, key: String, given: Given, set_by: SetBy) -> Result<()> {
        if self.known.sections().contains(&key.as_str()) {
            let cause = format!("`{key}` is a section; its keys go under a line that says [{key}]");
            return Err(self.fault(&set_by, cause));
        }
        if !self.known.all().contains(&key) {
            let cause = match given.value.as_table().filter(|_| !key.contains('.')) {
                Some(table) => self.known.unknown_section(&key, table.keys()),
                None => self.known.unknown_key(&key),
            };
            return Err(self.fault(&set_by, cause));
        }
        self.by_key.insert(key, Setting { given, set_by });
        Ok(())
    }

    /// The value of `key`, if it is set. `read` converts it, or says what was expected.
    pub(super) fn get<T>(&self, key: &str, read: impl Fn(&Given) -> Result<T, String>) -> Result<Option<T>> {
        let convert = |Setting { given, set_by }: &Setting| {
            read(given).map_err(|expected| {
                self.fault(set_by, format!("{key} must be {expected}; found {}", excerpt(&given.to_string())))
            })
        };
        self.by_key.get(key).map(convert).transpose()
    }

    /// An error at whichever of `keys` was set last, or in the whole config if none is set.
    pub(super) fn blame(&self, keys: &[&str], cause: impl Display) -> Error {
        let places = keys.iter().filter_map(|key| self.by_key.get(*key)).map(|setting| &setting.set_by);
        self.fault(places.max().unwrap_or(&SetBy::Saved), cause)
    }

    fn fault(&self, set_by: &SetBy, cause: impl Display) -> Error {
        match set_by {
            SetBy::Saved => Error::in_file(&self.name, cause),
            SetBy::Line(line) => on_line(&self.name, *line, cause),
            SetBy::Override { text, .. } => Error::Input(format!("--set {text}: {cause}")),
        }
    }
}

fn line_at(text: &str, offset: usize) -> u64 {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count() as u64
}

/// The parser's complaint with the line it is about, and a hint for the usual slips.
fn syntax_error(path: &Path, text: &str, error: &toml::de::Error) -> Error {
    let number = line_at(text, error.span().map_or(0, |span| span.start).min(text.trim_end().len()));
    let line = text.lines().nth(number as usize - 1).unwrap_or_default();
    let hint = if line.contains(['“', '”', '‘', '’']) {
        "; use straight quotes"
    } else if line.contains('\u{a0}') {
        "; replace the no-break space with a plain one"
    } else if line.contains('\\') {
        "; write a path with forward slashes, or in single quotes"
    } else {
        ""
    };
    on_line(path, number, format!("{} in `{}`{hint}", error.message(), excerpt(line.trim())))
}
