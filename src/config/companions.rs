//! Which of the files beside a `config.json` each kind of model has a use for.

use super::kinds::Example;
use crate::checkpoint::{
    ADDED_TOKENS, CHAT_TEMPLATE, GENERATION, PREPROCESSOR, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_SETTINGS,
    WORD_PIECES,
};

/// Each name is one of [`crate::checkpoint::COMPANIONS`].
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
