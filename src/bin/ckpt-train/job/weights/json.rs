//! Reads a JSON file of any size without holding it.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use ckpt_train::{Error, Result};
use serde::de::DeserializeSeed;

use self::Member::{Index, Key};
use crate::data::{Event, Walk};

/// Which member of an object or an array.
#[derive(Clone, Copy)]
pub(super) enum Member<'a> {
    Key(&'a str),
    Index(u32),
}

/// Gives `visit` each string and each whole number in the file, in order, with the way to it.
pub(super) fn walk(path: &Path, mut visit: impl FnMut(&[Member], Event)) -> Result<()> {
    // For each object or list around the value in hand: an object's key, and how many values have begun there.
    let mut around: Vec<(Option<String>, u32)> = Vec::new();
    let follow = &mut |depth: usize, event: Event| {
        around.truncate(depth);
        match (event, around.last_mut()) {
            (Event::Value, Some((_, count))) => *count = count.saturating_add(1),
            (Event::Value, None) => {}
            (Event::List, _) => around.push((None, 0)),
            (Event::Key(key), _) => around.push((Some(key.into()), 0)),
            (leaf, _) => {
                let way = around.iter().map(|(key, count)| key.as_deref().map_or(Index(count - 1), Key));
                visit(&way.collect::<Vec<_>>(), leaf);
            }
        }
        depth + 1
    };
    let file = File::open(path).map_err(|cause| Error::in_file(path, cause))?;
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(file));
    Walk { place: 0, visit: follow }.deserialize(&mut parser).map_err(|cause| Error::in_file(path, cause))
}
