//! Counts what a `tokenizer.json` holds, without keeping any of it, and bounds its memory from the counts.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, BufReader, Read};

use serde::de::DeserializeSeed;

use super::words::Words;
use crate::data::distinct::Distinct;
use crate::data::files::json_walk::{Event, Walk};
use crate::data::text::pieces::LONGEST_PIECE;

/// The JSON parser holds a whole string. SentencePiece's table of characters, the longest in use, has 317 KB.
const LONGEST_STRING: usize = 2 << 20;
/// A Unigram model's trie is freed by recursion, one frame a byte. SentencePiece allows 512 characters.
const LONGEST_UNIGRAM_TOKEN: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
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
        let visit = &mut |place, event: Event| {
            if matches!(event, Event::Value) {
                since_value.set(0);
            }
            census.count(place, event)
        };
        let walked = Walk { place: Place::Top, visit }.deserialize(&mut parser);
        walked.and_then(|()| parser.end()).map_err(|cause| cause.to_string())?;
        if census.kind()? == Algorithm::Unigram && census.tokens.longest > LONGEST_UNIGRAM_TOKEN {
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

    pub(super) fn kind(&self) -> Result<Algorithm, String> {
        match self.named_kind.as_deref() {
            Some("BPE") => Ok(Algorithm::Bpe),
            Some("Unigram") => Ok(Algorithm::Unigram),
            Some("WordPiece") => Ok(Algorithm::WordPiece),
            Some("WordLevel") => Ok(Algorithm::WordLevel),
            Some(other) => Err(format!("its model is `{other}`, not BPE, Unigram, WordPiece or WordLevel")),
            None if self.has_merges => Ok(Algorithm::Bpe),
            None if self.prefixes.is_some() => Ok(Algorithm::Unigram),
            None if self.has_word_limit => Ok(Algorithm::WordPiece),
            None => Ok(Algorithm::WordLevel),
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
            let cause = format!("a string is longer than the limit of {LONGEST_STRING} bytes");
            return Err(io::Error::other(cause));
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
    /// Inside a merge that is a list.
    MergedToken,
    AddedTokens,
    Regex,
    Setting,
}

impl Census {
    /// Gives the place that a list or a key leads to.
    fn count(&mut self, place: Place, event: Event) -> Place {
        match (event, place) {
            (Event::Key(key), _) => return self.enter(place, key),
            (Event::List, Place::Vocabulary | Place::ScoredToken) => return Place::ScoredToken,
            (Event::List, Place::Merges) => return Place::Merge,
            (Event::List, Place::Merge | Place::MergedToken) => return Place::MergedToken,
            (Event::List, Place::AddedTokens) => return Place::AddedTokens,
            (Event::Value, Place::Setting) => self.setting_values += 1,
            (Event::Value, Place::Merge) => self.merges += 1,
            (Event::List | Event::Value | Event::Whole(_), _) => {}
            (Event::Text(text), Place::ModelType) => self.named_kind = Some(crate::text::excerpt(text)),
            (Event::Text(text), Place::ScoredToken) => {
                self.tokens.add(text);
                self.prefixes.get_or_insert_default().add_prefixes(text);
            }
            (Event::Text(text), Place::Merge | Place::MergedToken) => self.merged.add(text),
            (Event::Text(text), Place::AddedTokens) => self.add_token(text),
            (Event::Text(text), Place::Regex) => self.regexes.add(text),
            (Event::Text(text), _) => self.settings.add(text),
        }
        Place::Setting
    }

    /// Counts the `key` of an object at `place`, and gives the place of its value.
    fn enter(&mut self, place: Place, key: &str) -> Place {
        match (place, key) {
            (Place::Top, "model") => return Place::Model,
            (Place::Top, "added_tokens") | (Place::AddedTokens, _) => return Place::AddedTokens,
            (Place::Model, "type") => return Place::ModelType,
            (Place::Model, "vocab") => return Place::Vocabulary,
            (Place::Model, "merges") => {
                self.has_merges = true;
                return Place::Merges;
            }
            (Place::Model, "max_input_chars_per_word") => self.has_word_limit = true,
            (Place::Vocabulary, token) => {
                self.tokens.add(token);
                return Place::Vocabulary;
            }
            (_, "Regex") => return Place::Regex,
            (_, other) => self.settings.add(other),
        }
        Place::Setting
    }
}
