//! A list of distinct tokens that can be searched both ways.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Its texts lie end to end in one buffer: a string apiece would take several times the memory, in
/// pieces too small for the allocator to give back. It serialises as a plain list.
#[derive(Clone, Debug, Default)]
pub(crate) struct Vocabulary {
    text: String,
    /// Where each token ends in `text`.
    ends: Vec<usize>,
    indices: HashTable<u32>,
    hasher: RandomState,
}

fn token_at<'a>(text: &'a str, ends: &[usize], index: u32) -> &'a str {
    let index = index as usize;
    &text[index.checked_sub(1).map_or(0, |before| ends[before])..ends[index]]
}

impl Vocabulary {
    /// With no room to spare, so that [`Vocabulary::bytes`] holds.
    pub(super) fn of<'a>(tokens: impl ExactSizeIterator<Item = &'a str> + Clone) -> Self {
        let mut vocabulary = Self {
            text: String::with_capacity(tokens.clone().map(str::len).sum()),
            ends: Vec::with_capacity(tokens.len()),
            indices: HashTable::with_capacity(tokens.len()),
            hasher: RandomState::new(),
        };
        for token in tokens {
            vocabulary.add(token);
        }
        vocabulary
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn get(&self, index: u32) -> Option<&str> {
        ((index as usize) < self.len()).then(|| token_at(&self.text, &self.ends, index))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len() as u32).map(|index| token_at(&self.text, &self.ends, index))
    }

    pub(super) fn find(&self, token: &str) -> Option<u32> {
        let is_it = |&index: &u32| token_at(&self.text, &self.ends, index) == token;
        self.indices.find(self.hasher.hash_one(token), is_it).copied()
    }

    /// The token's index, which is the next one if it is new.
    pub(super) fn add(&mut self, token: &str) -> u32 {
        self.find(token).unwrap_or_else(|| {
            let Self { text, ends, indices, hasher } = self;
            let index = ends.len() as u32;
            text.push_str(token);
            ends.push(text.len());
            let hash = |&index: &u32| hasher.hash_one(token_at(text, ends, index));
            indices.insert_unique(hash(&index), index, hash);
            index
        })
    }

    /// What [`Vocabulary::bytes`] is at most for this many `tokens` with `text` bytes in all.
    pub(super) fn bytes_for(tokens: u64, text: u64) -> u64 {
        // The table has a power of two of slots, of five bytes each, and is at most seven eighths full.
        let slots = (tokens.saturating_mul(8) / 7 + 1).next_power_of_two();
        text + 8 * tokens + 5 * slots + 64
    }

    /// The memory in use. Growing through [`Vocabulary::add`] can take three times this for a moment.
    pub(super) fn bytes(&self) -> u64 {
        (self.text.len() + size_of_val(self.ends.as_slice()) + self.indices.allocation_size()) as u64
    }
}

impl PartialEq for Vocabulary {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.ends == other.ends
    }
}

impl Serialize for Vocabulary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

/// Adds each token as it is parsed, so that no list of strings exists.
struct Filling(Vocabulary);

impl<'de> Visitor<'de> for Filling {
    type Value = Vocabulary;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a list of tokens")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut tokens: A) -> Result<Vocabulary, A::Error> {
        let Self(mut vocabulary) = self;
        while let Some(token) = tokens.next_element::<String>()? {
            let next_index = vocabulary.len();
            if vocabulary.add(&token) as usize != next_index {
                return Err(de::Error::custom("a vocabulary repeats a token"));
            }
        }
        vocabulary.text.shrink_to_fit();
        vocabulary.ends.shrink_to_fit();
        Ok(vocabulary)
    }
}

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Filling(Self::default()))
    }
}
