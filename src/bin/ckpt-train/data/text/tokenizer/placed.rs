//! Tokens with their places in the text.

use super::Tokenizer;
use crate::data::text::pieces::{self, LONGEST_PIECE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::data) struct Placed {
    pub id: u32,
    /// Where its last character ends, in bytes.
    pub end: usize,
}

impl Tokenizer {
    /// A text's tokens, with none added. None spans one of the sorted `cuts`. It may stop once it has `most`.
    pub(in crate::data) fn place(
        &self,
        text: &str,
        cuts: &[usize],
        most: usize,
    ) -> Result<Vec<Placed>, String> {
        self.guarded(|| {
            let mut tokens = Vec::new();
            let mut start = 0;
            for cut in cuts.iter().copied().chain([text.len()]) {
                while start < cut && tokens.len() < most {
                    let end = start + self.piece_length(&text[start..cut])?;
                    self.place_piece(&text[..end], start, &mut tokens)?;
                    start = end;
                }
            }
            Ok(tokens)
        })
    }

    /// How much of `text` can be encoded at once.
    fn piece_length(&self, text: &str) -> tokenizers::Result<usize> {
        const SHORT: usize = 64;
        let shortened = |length| text.floor_char_boundary(pieces::cut(&text.as_bytes()[..length]));
        let mut length = if text.len() > LONGEST_PIECE { shortened(LONGEST_PIECE) } else { text.len() };
        while length > SHORT && self.normalised_length(&text[..length])? > LONGEST_PIECE {
            length = shortened(length * 2 / 3);
        }
        Ok(length)
    }

    /// Adds the tokens of `text` from `start` on. Some tokenizers mark the start of whatever they are given, so a
    /// later piece is encoded after the character before it, or after a line's end if a token would span the two.
    fn place_piece(&self, text: &str, start: usize, tokens: &mut Vec<Placed>) -> tokenizers::Result<()> {
        let last = &text[text.floor_char_boundary(start.saturating_sub(1))..start];
        for before in [last, "\n", ""] {
            let found = self.inner.encode(format!("{before}{}", &text[start..]), false)?;
            let is_apart = |&(from, to): &(usize, usize)| to <= before.len() || from >= before.len();
            if found.get_offsets().iter().all(is_apart) {
                let placed = found.get_ids().iter().zip(found.get_offsets());
                let own = placed.filter(|(_, (_, end))| before.is_empty() || *end > before.len());
                tokens.extend(own.map(|(&id, &(_, end))| Placed { id, end: start + end - before.len() }));
                break;
            }
        }
        Ok(())
    }

    /// The text of each token that was added to the vocabulary, and whether it is marked as special.
    pub(in crate::data::text) fn added(&self) -> impl Iterator<Item = (&str, bool)> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().iter();
        added
            .filter(|&(&id, _)| self.is_special(id))
            .map(|(_, token)| (token.content.as_str(), token.special))
    }

    /// Whether this is one of the tokens that were added to the vocabulary, such as the markers of turns.
    pub(in crate::data::text) fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        // Some vocabularies add runs of white space too.
        added.get(&id).is_some_and(|token| token.content.contains(|c: char| !c.is_whitespace() && c != '▁'))
    }
}
