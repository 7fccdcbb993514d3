//! A text as an encoder takes it: its first tokens, between the marks that the tokenizer puts at both ends.

use ckpt_train::{Error, Result};

use crate::config::{Architecture, Pretrained, WORD_PIECES};
use crate::data::text::{Codec, TOKENIZER_CODE, TokenizerFile, first_piece};

/// A model's tokenizer, measured and not loaded yet.
pub(crate) struct EncoderFile<'a> {
    /// Absent for a model that has only seen bare ids.
    tokenizer: Option<TokenizerFile<'a>>,
    vocab: usize,
    /// The most ids that a text is given.
    pub most: usize,
}

impl<'a> EncoderFile<'a> {
    pub(crate) fn measure(pretrained: &'a Pretrained, max_length: usize) -> Result<Self> {
        let tokenizer = match (TokenizerFile::of(pretrained)?, pretrained.companion(WORD_PIECES)) {
            (Some(file), _) => Some(file),
            (None, Some(file)) => Some(TokenizerFile::from_word_pieces(file, pretrained)?),
            (None, None) => None,
        };
        if let Some(settings) = tokenizer.as_ref().map(|file| &file.settings) {
            let only = "\"right\", since a long text keeps its start";
            let checked = Architecture(&settings.keys).only("truncation_side", only, |side| side == "right");
            checked.map_err(|cause| Error::in_file(&settings.path, cause))?;
        }
        let vocab = pretrained.vocab().unwrap_or_default();
        Ok(Self { tokenizer, vocab, most: max_length.min(pretrained.positions()) })
    }

    pub(super) fn reads_text(&self) -> bool {
        self.tokenizer.is_some()
    }

    /// An upper bound on the memory of the encoder and of one text's ids, with [`TOKENIZER_CODE`].
    pub(crate) fn peak_bytes(&self) -> u64 {
        TOKENIZER_CODE + self.tokenizer.as_ref().map_or(0, TokenizerFile::peak_bytes) + 16 * self.most as u64
    }

    pub(crate) fn load(self) -> Result<Encoder> {
        let Self { tokenizer, vocab, most } = self;
        let codec = tokenizer.map_or(Ok(Codec::Numbers), Codec::of_tokenizer)?;
        let marks = codec.start().len() + codec.end().len();
        if most <= marks {
            return Err(Error::Input(format!(
                "a text of at most {most} tokens has no room beside the tokenizer's {marks} marks; raise data.max_length"
            )));
        }
        Ok(Encoder { codec, vocab, most })
    }
}

pub(crate) struct Encoder {
    codec: Codec,
    vocab: usize,
    most: usize,
}

impl Encoder {
    /// The ids of `text`, and whether its end was cut off. What lies beyond the cut is not tokenised.
    pub(crate) fn encode(&self, mut text: &str) -> Result<(Vec<u32>, bool), String> {
        let room = self.most - self.codec.end().len();
        let mut ids = self.codec.start().to_vec();
        let mut before = None;
        while !text.is_empty() && ids.len() <= room {
            let piece = first_piece(text);
            ids.extend(self.codec.encode_unmarked(piece, before)?);
            before = piece.chars().next_back();
            text = &text[piece.len()..];
        }
        let is_cut = ids.len() > room;
        ids.truncate(room);
        ids.extend(self.codec.end());
        Ok((self.codec.checked(ids, self.vocab)?, is_cut))
    }
}
