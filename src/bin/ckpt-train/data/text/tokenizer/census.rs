//! Counts what a `tokenizer.json` holds, without keeping any of it, and bounds its memory from the counts.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;
use std::io::{self, BufReader, Read};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::words::Words;
use crate::data::distinct::Distinct;
use crate::data::text::pieces::LONGEST_PIECE;

/// The JSON parser holds a whole string. SentencePiece's table of characters, the longest in use, has 317 KB.
const LONGEST_STRING: usize = 2 << 20;
/// A Unigram model's trie is freed by recursion, one frame a byte. SentencePiece allows 512 characters.
const LONGEST_UNIGRAM_TOKEN: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bpe,
    Unigram,
    WordPiece,
    WordLevel,
}

/// Some strings.
#[derive(Clone, Copy, Default)]
struct Strings {
    count: u64,
    bytes: u64,
    longest: u64,
}

impl Strings {
    fn add(&mut self, text: &str) {
        self.count += 1;
        self.bytes += text.len() as u64;
        self.longest = self.longest.max(text.len() as u64);
    }

    /// With each in an allocation of its own. `malloc` gives 32 bytes or more, and a large one is whole pages.
    fn allocated(self) -> u64 {
        32 * self.count + self.bytes + self.bytes / 4
    }
}

#[derive(Default)]
pub(super) struct Census {
    /// The model's `type`, which old files lack.
    named_kind: Option<String>,
    has_merges: bool,
    has_word_limit: bool,
    tokens: Strings,
    /// Of a vocabulary that is a list, as Unigram's is: the inner nodes of its trie.
    prefixes: Option<Distinct>,
    merges: u64,
    merged: Strings,
    added: Strings,
    /// Their checksums, since the settings list most of them again.
    added_before: HashSet<u32>,
    /// All else: the normalizer, the pre-tokenizer and so on.
    settings: Strings,
    setting_values: u64,
    regexes: Strings,
}

/// A hash table of `entries` of `size` bytes: a power of two of slots, at most seven eighths full.
fn table(entries: u64, size: u64) -> u64 {
    (entries * 8 / 7 + 1).next_power_of_two() * (size + 1)
}

impl Census {
    /// Of `file`, and of the tokens that are `added` to it.
    pub(super) fn take<'a>(file: impl Read, added: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let since_value = Cell::new(0);
        let mut parser =
            serde_json::Deserializer::from_reader(BufReader::new(Capped { file, since_value: &since_value }));
        let mut census = Self::default();
        let counter = Counter { census: &mut census, place: Place::Top, since_value: &since_value };
        counter.deserialize(&mut parser).and_then(|()| parser.end()).map_err(|cause| cause.to_string())?;
        if census.kind()? == Kind::Unigram && census.tokens.longest > LONGEST_UNIGRAM_TOKEN {
            return Err(format!("a token is longer than the limit of {LONGEST_UNIGRAM_TOKEN} bytes"));
        }
        added.for_each(|token| census.add_token(token));
        census.added_before = HashSet::new();
        Ok(census)
    }

    fn add_token(&mut self, text: &str) {
        if self.added_before.insert(crc32fast::hash(text.as_bytes())) {
            self.added.add(text);
        }
    }

    pub(super) fn kind(&self) -> Result<Kind, String> {
        match self.named_kind.as_deref() {
            Some("BPE") => Ok(Kind::Bpe),
            Some("Unigram") => Ok(Kind::Unigram),
            Some("WordPiece") => Ok(Kind::WordPiece),
            Some("WordLevel") => Ok(Kind::WordLevel),
            Some(other) => Err(format!("its model is `{other}`, not BPE, Unigram, WordPiece or WordLevel")),
            None if self.has_merges => Ok(Kind::Bpe),
            None if self.prefixes.is_some() => Ok(Kind::Unigram),
            None if self.has_word_limit => Ok(Kind::WordPiece),
            None => Ok(Kind::WordLevel),
        }
    }

    /// An upper bound on the tokenizer's memory while it is built and used. It follows the `tokenizers`
    /// crate's own structures, and a test holds it to the operating system's count.
    pub(super) fn peak_bytes(&self) -> u64 {
        self.model_bytes() + self.added_token_bytes() + self.setting_bytes() + self.working_bytes()
    }

    fn model_bytes(&self) -> u64 {
        let tokens = self.tokens.count;
        // Each token is held twice, in maps from it and to it. One grows while the other is whole.
        let vocabulary = 2 * self.tokens.allocated() + 5 * table(tokens, 32) / 2;
        // A list of pairs of strings, which doubles as it is read, and then a map of ids.
        let merges =
            96 * self.merges + self.merged.allocated() + 32 * self.merges + 2 * table(self.merges, 16);
        // A node's table has four slots of 80 bytes at least, and each further branch adds at most 190 bytes.
        let trie = self.prefixes.as_ref().map_or(0, |nodes| 368 * nodes.count() + 190 * tokens + (1 << 20));
        let words = if self.has_merges { Words::PEAK_BYTES } else { 0 };
        vocabulary + merges + trie + words
    }

    /// Their entries in the settings and in four maps, and the automaton that finds them, with a state for each byte.
    fn added_token_bytes(&self) -> u64 {
        768 * self.added.count + 128 * self.added.bytes
    }

    fn setting_bytes(&self) -> u64 {
        // The pattern of GPT-2 is built in, and takes its share of the working memory.
        let regexes = (2 << 20) * self.regexes.count + (16 << 10) * self.regexes.bytes;
        // They are parsed through several trees of values.
        1024 * self.setting_values + 12 * self.settings.bytes + regexes
    }

    /// At worst each byte of a piece becomes a word of its own, with its copies, offsets and tokens.
    fn working_bytes(&self) -> u64 {
        const PER_BYTE: u64 = 768;
        const BUILT_IN_PATTERNS: u64 = 2 << 20;
        let longest_token = self.tokens.longest.max(self.added.longest);
        PER_BYTE * LONGEST_PIECE as u64 + BUILT_IN_PATTERNS + 64 * longest_token
    }
}

/// Fails once too much has been read since the last value ended.
struct Capped<'a, R> {
    file: R,
    since_value: &'a Cell<usize>,
}

impl<R: Read> Read for Capped<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.since_value.get() > LONGEST_STRING {
            return Err(io::Error::other(format!(
                "a string is longer than the limit of {LONGEST_STRING} bytes"
            )));
        }
        self.file.read(buffer).inspect(|count| self.since_value.set(self.since_value.get() + count))
    }
}

/// Where in the file a value lies.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Top,
    Model,
    ModelType,
    Vocabulary,
    /// Inside an entry of a vocabulary that is a list.
    ScoredToken,
    Merges,
    Merge,
    AddedTokens,
    Regex,
    Setting,
}

/// Adds one JSON value, and all that is in it, to a census.
struct Counter<'a> {
    census: &'a mut Census,
    place: Place,
    since_value: &'a Cell<usize>,
}

impl Counter<'_> {
    fn at(&mut self, place: Place) -> Counter<'_> {
        Counter { census: self.census, place, since_value: self.since_value }
    }

    /// Notes the `key` of an object here, and gives the place of its value.
    fn enter(&mut self, key: &str) -> Place {
        match (self.place, key) {
            (Place::Top, "model") => Place::Model,
            (Place::Top, "added_tokens") | (Place::AddedTokens, _) => Place::AddedTokens,
            (Place::Model, "type") => Place::ModelType,
            (Place::Model, "vocab") => Place::Vocabulary,
            (Place::Model, "merges") => {
                self.census.has_merges = true;
                Place::Merges
            }
            (Place::Model, "max_input_chars_per_word") => {
                self.census.has_word_limit = true;
                Place::Setting
            }
            (Place::Vocabulary, token) => {
                self.census.tokens.add(token);
                Place::Vocabulary
            }
            (_, "Regex") => Place::Regex,
            (_, other) => {
                self.census.settings.add(other);
                Place::Setting
            }
        }
    }
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        self.since_value.set(0);
        self.census.setting_values += u64::from(self.place == Place::Setting);
        parser.deserialize_any(self)
    }
}

/// Accepts values that hold no memory of their own.
macro_rules! pass_over {
    ($($visit:ident($($kind:ty)?)),+) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        })+
    };
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    pass_over!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        let census = self.census;
        match self.place {
            Place::ModelType => census.named_kind = Some(crate::text::excerpt(text)),
            Place::ScoredToken => {
                census.tokens.add(text);
                census.prefixes.get_or_insert_default().add_prefixes(text);
            }
            Place::Merge => census.merged.add(text),
            Place::AddedTokens => census.add_token(text),
            Place::Regex => census.regexes.add(text),
            _ => census.settings.add(text),
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        let inner = match self.place {
            Place::Vocabulary | Place::ScoredToken => Place::ScoredToken,
            Place::Merges | Place::Merge => Place::Merge,
            Place::AddedTokens => Place::AddedTokens,
            _ => Place::Setting,
        };
        while list.next_element_seed(self.at(inner))?.is_some() {
            self.census.merges += u64::from(self.place == Place::Merges);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            let place = self.enter(&key);
            object.next_value_seed(self.at(place))?;
        }
        Ok(())
    }
}
