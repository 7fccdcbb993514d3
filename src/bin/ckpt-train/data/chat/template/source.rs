//! Finds a model's chat template, and the special tokens that it may name.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use ckpt_train::{Error, Result};

use crate::config::{CHAT_TEMPLATE, Pretrained, limits, template_in};
use crate::data::text::TokenizerSettings;

/// A template that has not been compiled yet.
pub(crate) struct TemplateSource {
    pub path: PathBuf,
    pub text: String,
    /// Such as `bos_token`, with its text.
    pub(super) tokens: Vec<(String, String)>,
}

fn read(path: &Path, mut file: &File) -> Result<String> {
    let mut text = String::new();
    let read = file.rewind().and_then(|()| file.take(limits::CONFIG_BYTES).read_to_string(&mut text));
    read.map_err(|cause| Error::in_file(path, cause))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

impl TemplateSource {
    /// `None` if the model has no template.
    pub(crate) fn find(pretrained: &Pretrained) -> Result<Option<Self>> {
        let TokenizerSettings { mut path, keys, named: tokens, .. } = TokenizerSettings::of(pretrained)?;
        let mut text = template_in(&keys);
        if let Some((own, file)) = pretrained.companion(CHAT_TEMPLATE) {
            text = Some(read(own, file)?);
            path = own.into();
        }
        Ok(text.filter(|text| !text.trim().is_empty()).map(|text| Self { path, text, tokens }))
    }

    pub(crate) fn require(pretrained: &Pretrained) -> Result<Self> {
        Self::find(pretrained)?.ok_or_else(|| {
            let cause = "this model has no chat template in chat_template.jinja or tokenizer_config.json; name a \
                         Jinja file in model.chat_template, or set that to \"sample:plain\"";
            Error::in_file(&pretrained.path, cause)
        })
    }

    /// The text of the token that the settings call `name`.
    pub(in crate::data::chat) fn token(&self, name: &str) -> Option<&str> {
        self.tokens.iter().find(|token| token.0 == name).map(|token| token.1.as_str())
    }
}
