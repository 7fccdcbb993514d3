//! The ids of recent words, for a tokenizer that gives a word the same ids wherever it stands.
//!
//! Most words of a text have come up before, and finding one here is far quicker than tokenising it again.

use std::collections::HashMap;

use tokenizers::{ModelWrapper, PreTokenizerWrapper, Result, Tokenizer};

/// A full table is emptied. It has 65,536 slots, and grows when seven eighths are in use.
const MOST_WORDS: usize = 56_000;
/// Longer words rarely come again.
const LONGEST_WORD: usize = 23;
const MOST_IDS: usize = 5;

/// Its length, and then its bytes.
type Word = [u8; LONGEST_WORD + 1];

#[derive(Clone, Copy)]
struct Ids {
    count: u32,
    ids: [u32; MOST_IDS],
}

#[derive(Default)]
pub(super) struct Words(HashMap<Word, Ids>);

/// Whether no token spans the place before a space that follows anything but white space.
///
/// That holds for GPT-2's pattern: no match has a space but at its start, or as part of a run of white space.
fn splits_before_spaces(tokenizer: &Tokenizer) -> bool {
    let steps = match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(sequence)) => sequence.as_ref(),
        Some(step) => std::slice::from_ref(step),
        None => &[],
    };
    let Some((PreTokenizerWrapper::ByteLevel(last), earlier)) = steps.split_last() else { return false };
    let ModelWrapper::BPE(model) = tokenizer.get_model() else { return false };
    let mut added = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
    last.use_regex
        && !last.add_prefix_space
        && earlier.iter().all(|step| matches!(step, PreTokenizerWrapper::Digits(_)))
        && tokenizer.get_normalizer().is_none()
        && model.dropout.is_none()
        && added
            .all(|token| !(token.lstrip || token.rstrip || token.single_word || token.content.contains(' ')))
}

impl Words {
    /// The table at its largest, beside the smaller one that it grew from.
    pub(super) const PEAK_BYTES: u64 = (65_536 + 32_768) * (size_of::<(Word, Ids)>() as u64 + 1);

    /// `None` unless it would give the ids that `tokenizer` gives for a whole text.
    pub(super) fn of(tokenizer: &Tokenizer) -> Option<Self> {
        splits_before_spaces(tokenizer).then(Self::default)
    }

    pub(super) fn encode(
        &mut self,
        text: &str,
        encode: impl Fn(&str) -> Result<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let follows_solid = |&at: &usize| text[..at].ends_with(|before: char| !before.is_whitespace());
        let ends = text.match_indices(' ').map(|(at, _)| at).filter(follows_solid).chain([text.len()]);
        let mut all = Vec::new();
        let mut start = 0;
        for end in ends {
            let word = &text[start..end];
            start = end;
            let key = key_of(word);
            if let Some(known) = key.and_then(|key| self.0.get(&key)) {
                all.extend(&known.ids[..known.count as usize]);
                continue;
            }
            let ids = encode(word)?;
            if let Some(key) = key {
                self.remember(key, &ids);
            }
            all.extend(ids);
        }
        Ok(all)
    }

    fn remember(&mut self, key: Word, ids: &[u32]) {
        let mut entry = Ids { count: ids.len() as u32, ids: [0; MOST_IDS] };
        let Some(room) = entry.ids.get_mut(..ids.len()) else { return };
        room.copy_from_slice(ids);
        if self.0.len() == MOST_WORDS {
            self.0.clear();
        }
        self.0.insert(key, entry);
    }
}

fn key_of(word: &str) -> Option<Word> {
    let mut key = [0; LONGEST_WORD + 1];
    key.get_mut(1..=word.len())?.copy_from_slice(word.as_bytes());
    key[0] = word.len() as u8;
    Some(key)
}

#[cfg(test)]
mod tests {
    use tokenizers::AddedToken;
    use tokenizers::models::bpe::{BPE, Vocab};
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;
    use ckpt_train::random::Key;

    /// Bytes, and merges that would span spaces and line ends if the pattern let them.
    fn byte_level() -> Tokenizer {
        let merges =
            [("Ġ", "a"), ("a", "Ġ"), ("Ġ", "Ġ"), ("Ċ", "Ġ"), ("'", "s"), ("1", "1"), (".", "Ġ"), ("Ġa", "a")];
        let mut tokens: Vec<String> = ByteLevel::alphabet().into_iter().map(String::from).collect();
        tokens.sort();
        tokens.extend(merges.map(|(left, right)| format!("{left}{right}")));
        let vocabulary: Vocab = tokens.into_iter().zip(0..).collect();
        let merges = merges.map(|(left, right)| (left.into(), right.into())).into();
        let mut tokenizer =
            Tokenizer::new(BPE::builder().vocab_and_merges(vocabulary, merges).build().unwrap());
        tokenizer.with_pre_tokenizer(Some(ByteLevel::new(false, true, true)));
        tokenizer.add_tokens([AddedToken::from("<end>", true)]).unwrap();
        tokenizer
    }

    #[test]
    fn a_text_has_the_same_ids_word_by_word() {
        let tokenizer = byte_level();
        let whole = |text: &str| Ok(tokenizer.encode_fast(text, false)?.get_ids().to_vec());
        let mut words = Words::of(&tokenizer).unwrap();
        let parts = ["a", "a", " ", " ", " ", "\n", "\u{a0}", "'s", "1", ".", "é", "<end>", "\0"];
        for seed in 0..200 {
            let pick = |index| parts[Key::new(seed).below(index, parts.len() as u64) as usize];
            let text: String = (0..seed % 40).map(pick).collect();
            assert_eq!(words.encode(&text, whole).unwrap(), whole(&text).unwrap(), "{text:?}");
        }
    }

    #[test]
    fn a_token_that_reaches_over_a_space_rules_it_out() {
        for token in [AddedToken::from("a a", false), AddedToken::from("<mask>", true).rstrip(true)] {
            let mut tokenizer = byte_level();
            tokenizer.add_tokens([token]).unwrap();
            assert!(Words::of(&tokenizer).is_none());
        }
    }
}
