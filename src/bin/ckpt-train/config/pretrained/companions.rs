//! Which of the files beside a `config.json` each kind of model has a use for.

use crate::config::kinds::Example;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const GENERATION: &str = "generation_config.json";
pub(crate) const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// A WordPiece vocabulary, a token on each line. Older BERTs have no other tokenizer.
pub(crate) const WORD_PIECES: &str = "vocab.txt";
pub(crate) const PREPROCESSOR: &str = "preprocessor_config.json";

/// Each name is one of [`ckpt_train::checkpoint::COMPANIONS`].
#[derive(Clone, Copy)]
pub(crate) struct Companions {
    /// Any one of these turns examples into the model's input.
    pub main: &'static [&'static str],
    /// These change how the model is used, and nearly every model has them.
    pub settings: &'static [&'static str],
    /// These do too, but many models keep the same in `tokenizer_config.json` instead.
    pub extras: &'static [&'static str],
    /// These repeat the main one, and are kept for Transformers.
    others: &'static [&'static str],
}

impl Companions {
    pub(crate) fn of(example: Example) -> Self {
        match example {
            Example::Image => Self { main: &[PREPROCESSOR], settings: &[], extras: &[], others: &[] },
            Example::Labelled => Self {
                main: &[TOKENIZER, WORD_PIECES],
                settings: &[TOKENIZER_SETTINGS],
                extras: &[SPECIAL_TOKENS, ADDED_TOKENS],
                others: &[],
            },
            Example::Text | Example::Pair => Self {
                main: &[TOKENIZER],
                settings: &[GENERATION, TOKENIZER_SETTINGS],
                extras: &[CHAT_TEMPLATE, SPECIAL_TOKENS, ADDED_TOKENS],
                others: &["vocab.json", "merges.txt", "tokenizer.model"],
            },
        }
    }

    /// The main ones come last.
    pub(crate) fn all(self) -> impl Iterator<Item = &'static str> {
        self.others.iter().chain(self.extras).chain(self.settings).chain(self.main).copied()
    }
}
