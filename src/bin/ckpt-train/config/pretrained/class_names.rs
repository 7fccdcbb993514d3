//! A classifier's `config.json`, read and written without holding its names of classes: they can be megabytes.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use ckpt_train::{Error, Result};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::config::limits;
use crate::text::excerpt;

const NAMES: &str = "id2label";
const NUMBERS: &str = "label2id";

type Visit<'a> = &'a mut dyn FnMut(u32, &str);

/// Gives `visit` the number and the name of each class in the `config.json` at `path`, and returns its other keys.
pub(crate) fn for_each_class(path: &Path, mut visit: impl FnMut(u32, &str)) -> Result<Value> {
    read_without_classes(path, &mut visit).map_err(|cause| Error::in_file(path, cause))
}

/// Every key but the two that list the classes, which go to `visit`.
pub(super) fn read_without_classes(path: &Path, visit: &mut dyn FnMut(u32, &str)) -> io::Result<Value> {
    let mut file = BufReader::new(File::open(path)?);
    if file.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
        file.consume(3);
    }
    let left = Cell::new(limits::CONFIG_BYTES);
    let mut parser = serde_json::Deserializer::from_reader(Rationed { file, left: &left });
    let json = parser.deserialize_map(Top { visit, left: &left })?;
    parser.end()?;
    Ok(json)
}

/// Fails once nothing is `left`.
struct Rationed<'a> {
    file: BufReader<File>,
    left: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        let too_large = || io::Error::other(format!("it passes the limit of {} bytes", limits::CONFIG_BYTES));
        self.left.set(self.left.get().checked_sub(count as u64).ok_or_else(too_large)?);
        Ok(count)
    }
}

struct Top<'a> {
    visit: Visit<'a>,
    left: &'a Cell<u64>,
}

impl<'de> Visitor<'de> for Top<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = members.next_key::<String>()? {
            if key != NAMES && key != NUMBERS {
                kept.insert(key, members.next_value()?);
                continue;
            }
            let left = self.left.get();
            members
                .next_value_seed(Classes { visit: (key == NAMES).then_some(self.visit), left: self.left })?;
            self.left.set(left);
        }
        Ok(kept.into())
    }
}

/// One of the two lists. Each entry has the ration of a whole file.
struct Classes<'a> {
    /// Absent for the list that only repeats the other.
    visit: Option<Visit<'a>>,
    left: &'a Cell<u64>,
}

impl<'de> DeserializeSeed<'de> for Classes<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Classes<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "`{NAMES}` and `{NUMBERS}` to be objects")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            self.left.set(limits::CONFIG_BYTES);
            let Some(visit) = &mut self.visit else {
                entries.next_value::<IgnoredAny>()?;
                continue;
            };
            let class = key.parse().ok().filter(|&class: &u32| (class as usize) < limits::CLASSES);
            let class = class.ok_or_else(|| {
                de::Error::custom(format!("`{NAMES}` has `{}` for the number of a class", excerpt(&key)))
            })?;
            match entries.next_value()? {
                Value::String(name) => visit(class, &name),
                other => visit(class, &other.to_string()),
            }
        }
        Ok(())
    }
}

/// A `config.json` with its two lists of classes.
pub(crate) struct WithClasses<'a> {
    pub json: &'a Value,
    pub count: usize,
    pub name_of: &'a dyn Fn(usize) -> String,
}

impl Serialize for WithClasses<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut members = serializer.serialize_map(None)?;
        for (key, value) in self.json.as_object().into_iter().flatten() {
            if !matches!(key.as_str(), "num_labels" | "_num_labels") {
                members.serialize_entry(key, value)?;
            }
        }
        let classes = || (0..self.count).map(|class| (class, (self.name_of)(class)));
        members.serialize_entry(NAMES, &Lazy(classes))?;
        members.serialize_entry(NUMBERS, &Lazy(|| classes().map(|(class, name)| (name, class))))?;
        members.end()
    }
}

/// An object whose entries are made as they are written.
struct Lazy<F>(F);

impl<F: Fn() -> I, I: Iterator<Item = (K, V)>, K: Serialize, V: Serialize> Serialize for Lazy<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map((self.0)())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_names_of_classes_may_pass_the_limit_on_a_config_but_nothing_else() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let name_of = |class| format!("{class:0>4000}");
        let json = json!({ "model_type": "vit", "num_labels": 3 });
        let whole = WithClasses { json: &json, count: 300, name_of: &name_of };
        std::fs::write(&file, serde_json::to_vec(&whole).unwrap()).unwrap();
        let mut count = 0;
        let rest = read_without_classes(file.path(), &mut |class, name| {
            assert_eq!(name, name_of(class as usize));
            count += 1;
        });
        assert_eq!((count, rest.unwrap()), (300, json!({ "model_type": "vit" })));

        std::fs::write(&file, json!({ "notes": "a".repeat(1 << 20) }).to_string()).unwrap();
        assert!(for_each_class(file.path(), |_, _| {}).unwrap_err().to_string().contains("passes the limit"));
    }
}
