//! Where a language model's text ends, as Transformers reads it from `generation_config.json`.

use serde_json::{Map, Value};

use super::architecture::Architecture;

const END_IDS: &str = "eos_token_id";
const END_TEXTS: &str = "stop_strings";

/// A `generation_config.json`, and the ends that have been added to it.
pub(crate) struct Generation {
    /// An object.
    json: Value,
    is_changed: bool,
}

impl Generation {
    /// Transformers reads `config.json` only if there is no `file`, so its end ids are added to the file's.
    pub(crate) fn new(file: Map<String, Value>, architecture: Architecture) -> Self {
        let mut generation = Self { json: file.into(), is_changed: false };
        generation.add_ends(&architecture.ids(END_IDS), None);
        generation
    }

    /// What Transformers takes from `config.json` where there is no file.
    pub(super) fn implied_by(architecture: Architecture) -> Self {
        let keys = ["bos_token_id", END_IDS, "pad_token_id"].into_iter();
        let given = keys.filter_map(|key| Some((key.to_owned(), architecture.0.get(key)?.clone())));
        Self { json: given.collect::<Map<_, _>>().into(), is_changed: false }
    }

    pub(super) fn ids(&self, key: &str) -> Vec<u32> {
        Architecture(&self.json).ids(key)
    }

    pub(crate) fn ends_at(&self, text: &str) -> bool {
        self.end_texts().iter().any(|known| known == text)
    }

    fn end_texts(&self) -> Vec<Value> {
        match &self.json[END_TEXTS] {
            Value::Null => Vec::new(),
            Value::Array(texts) => texts.clone(),
            text => vec![text.clone()],
        }
    }

    /// Makes a text end at these `ids` too, and at a `text` that is no token of its own.
    pub(crate) fn add_ends(&mut self, ids: &[u32], text: Option<&str>) {
        for id in ids {
            let known = self.ids(END_IDS);
            if !known.contains(id) {
                self.set(END_IDS, [known, vec![*id]].concat().into());
            }
        }
        if let Some(text) = text.filter(|text| !self.ends_at(text)) {
            self.set(END_TEXTS, [self.end_texts(), vec![text.into()]].concat().into());
        }
    }

    fn set(&mut self, key: &str, value: Value) {
        self.json[key] = value;
        // Transformers 4 rebuilds a file with this mark from `config.json`.
        self.json.as_object_mut().map(|keys| keys.shift_remove("_from_model_config"));
        self.is_changed = true;
    }

    /// The file to write, unless the model's own says the same.
    pub(crate) fn changed(&self) -> Option<&Value> {
        self.is_changed.then_some(&self.json)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_gains_each_end_once_and_keeps_its_other_settings() {
        let architecture = json!({ "eos_token_id": 2, "bos_token_id": 1, "vocab_size": 9 });
        let file = json!({ "eos_token_id": 5, "top_k": 3, "_from_model_config": true });
        let mut own = Generation::new(file.as_object().unwrap().clone(), Architecture(&architecture));
        own.add_ends(&[7, 5, 7], Some("END"));
        let expected = json!({ "eos_token_id": [5, 2, 7], "top_k": 3, "stop_strings": ["END"] });
        assert_eq!(own.changed(), Some(&expected));

        let mut implied = Generation::implied_by(Architecture(&architecture));
        implied.add_ends(&[2], None);
        assert_eq!(implied.changed(), None);
        implied.add_ends(&[7], None);
        assert_eq!(implied.changed(), Some(&json!({ "bos_token_id": 1, "eos_token_id": [2, 7] })));
    }
}
