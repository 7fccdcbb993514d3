//! Reads a JSON file of any size without holding it.

use std::fmt;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use ckpt_train::{Error, Result};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

/// Which member of an object or an array.
#[derive(Clone, Copy)]
pub(super) enum Member<'a> {
    Key(&'a str),
    Index(u32),
}

pub(super) enum Leaf<'a> {
    Text(&'a str),
    Whole(u64),
}

/// Gives `visit` each string and each whole number in the file, in order, with the way to it.
pub(super) fn walk(path: &Path, mut visit: impl FnMut(&[Member], Leaf)) -> Result<()> {
    let file = File::open(path).map_err(|cause| Error::in_file(path, cause))?;
    let mut reader = serde_json::Deserializer::from_reader(BufReader::new(file));
    Walk { way: &[], visit: &mut visit }.deserialize(&mut reader).map_err(|cause| Error::in_file(path, cause))
}

struct Walk<'a> {
    way: &'a [Member<'a>],
    visit: &'a mut dyn FnMut(&[Member], Leaf),
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        (self.visit)(self.way, Leaf::Text(text));
        Ok(())
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        (self.visit)(self.way, Leaf::Whole(number));
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for index in 0..u32::MAX {
            let way = [self.way, &[Member::Index(index)]].concat();
            if items.next_element_seed(Walk { way: &way, visit: self.visit })?.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            let way = [self.way, &[Member::Key(&key)]].concat();
            members.next_value_seed(Walk { way: &way, visit: self.visit })?;
        }
        Ok(())
    }
}
