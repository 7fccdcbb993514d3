//! A template and a tokenizer together: from conversations to ids.

use super::answers::{self, Span};
use super::conversation::Conversation;
use super::template::{Context, Template, TemplateSource};
use crate::config::{DataConfig, Date, LossOn};
use crate::data::text::{Codec, Placed};
use crate::{Error, Result};

/// One conversation, ready to be trained on.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Row {
    pub ids: Vec<u32>,
    /// For each id, whether the model learns to predict it. The first never is a target.
    pub is_target: Vec<bool>,
    /// Whether the conversation went on beyond these.
    pub is_cut: bool,
}

/// What tells that an answer is over.
pub(crate) struct Stop {
    pub ids: Vec<u32>,
    /// The marker that ends a turn, if it is no token of its own.
    pub text: Option<String>,
}

pub(crate) struct ChatFormat {
    pub codec: Codec,
    template: Template,
    /// What follows an answer.
    closing: String,
    vocab: usize,
    end_token: Option<String>,
}

impl ChatFormat {
    /// An upper bound on the template's memory while it renders so many `messages`, of this `length` in all.
    pub(crate) fn bytes(source: &TemplateSource, messages: usize, length: usize) -> u64 {
        Template::bytes(source) + Self::row_bytes(messages, length)
    }

    /// The part of that which grows with the conversation: the engine's, and copies of the messages and the text.
    pub(super) fn row_bytes(messages: usize, length: usize) -> u64 {
        Template::rendering_bytes(messages, length) + (8 * length + 1024 * messages) as u64
    }

    pub(crate) fn new(
        source: &TemplateSource,
        codec: Codec,
        vocab: usize,
        config: &DataConfig,
    ) -> Result<Self> {
        if matches!(codec, Codec::Numbers) {
            return Err(Error::in_file(&source.path, "a conversation needs the model's tokenizer.json too"));
        }
        let mut template = Template::compile(source, config.date.unwrap_or_else(Date::today))?;
        let closing = answers::closing(&mut template).map_err(Error::Input)?;
        let end_token = source.token("eos_token").map(Into::into);
        Ok(Self { codec, template, closing, vocab, end_token })
    }

    pub(super) fn marks_ends(&self) -> bool {
        !self.closing.is_empty()
    }

    /// The first `most` ids of a conversation whose row has this `length` in bytes.
    pub(super) fn encode(
        &mut self,
        conversation: &Conversation,
        length: usize,
        most: usize,
        loss_on: LossOn,
    ) -> Result<Row, String> {
        let context = Context::new(conversation, length);
        let text = self.template.render(&context, false)?;
        let mut tokens = self.codec.place(&text, most + 1)?;
        let is_cut = tokens.len() > most;
        tokens.truncate(most);

        let mut is_target = vec![loss_on == LossOn::All; tokens.len()];
        let kept = tokens.last().map_or(0, |last| last.end);
        for (index, message) in conversation.messages.iter().enumerate() {
            if loss_on == LossOn::Answers
                && message.is_answer
                && let Some(span) = answers::find(&mut self.template, &context, index, &text, &self.closing)?
            {
                if span.content.start >= kept {
                    break;
                }
                self.mark(&span, &tokens, &mut is_target);
            }
        }
        is_target.iter_mut().take(1).for_each(|first| *first = false);
        let ids = self.codec.checked(tokens.iter().map(|token| token.id).collect(), self.vocab)?;
        Ok(Row { ids, is_target, is_cut })
    }

    /// Marks each token that holds some of an answer or of its marker, which ends at its first special token.
    fn mark(&self, span: &Span, tokens: &[Placed], is_target: &mut [bool]) {
        let first = tokens.partition_point(|token| token.end <= span.content.start);
        let mut start = span.content.start;
        for (token, is_target) in tokens.iter().zip(is_target).skip(first) {
            // The tokens that share one character all end with it.
            if start >= span.marker_end && token.end > span.marker_end {
                break;
            }
            *is_target = true;
            if token.end > span.content.end && self.codec.is_special(token.id) {
                break;
            }
            start = token.end;
        }
    }

    /// The text after which the model answers.
    pub(crate) fn prompt_text(&mut self, conversation: &Conversation) -> Result<String, String> {
        let length = conversation.messages.iter().map(|message| message.content().len()).sum();
        self.template.render(&Context::new(conversation, length), true)
    }

    /// The ids after which the model answers, or `None` if they are more than `most`.
    pub(crate) fn prompt(
        &mut self,
        conversation: &Conversation,
        most: usize,
    ) -> Result<Option<Vec<u32>>, String> {
        let text = self.prompt_text(conversation)?;
        let ids: Vec<u32> = self.codec.place(&text, most + 1)?.iter().map(|token| token.id).collect();
        if ids.is_empty() {
            return Err("the chat template gives no text for this conversation".into());
        }
        (ids.len() <= most).then(|| self.codec.checked(ids, self.vocab)).transpose()
    }

    pub(crate) fn stop(&self) -> Result<Stop, String> {
        let first_special = |text: &str| -> Result<Option<u32>, String> {
            let tokens = self.codec.place(text, text.len())?;
            Ok(tokens.iter().map(|token| token.id).find(|&id| self.codec.is_special(id)))
        };
        let marker = first_special(&self.closing)?;
        let end = first_special(self.end_token.as_deref().unwrap_or_default())?;
        let text = (marker.is_none() && self.marks_ends()).then(|| self.closing.clone());
        Ok(Stop { ids: marker.into_iter().chain(end).collect(), text })
    }
}
