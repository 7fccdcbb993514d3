//! `ckpt-train predict`, for a language model: continues each prompt, and prints as it goes.

use ckpt_train::{Bytes, Error, Result};

use super::answers::Answers;
use super::converse::converse;
use super::decoding::{Decoder, LanguageModel, Reading};
use super::inputs::{Inputs, Text};
use super::request::{Needs, Pass, Request};
use crate::config::Pretrained;
use crate::data::{Codec, Need, TOKENIZER_CODE, TemplateSource, TokenizerFile};
use crate::terminal::output::note;

/// Room for one piece of a prompt: as it came, as ids, and as it is printed.
const PIECE_BYTES: Bytes = Bytes::mib(1);

struct Generator<'a> {
    decoder: Decoder<'a>,
    codec: Codec,
    vocab: usize,
    /// Of a transformer, in tokens.
    longest_prompt: usize,
    /// What a prompt with no tokens at all is taken to be.
    empty_prompt: u32,
}

/// `passes` are what `model` runs.
pub(crate) fn generate(
    request: &Request,
    inputs: Inputs,
    passes: Vec<Pass>,
    model: LanguageModel,
) -> Result<()> {
    let config = &request.config;
    let [vocab, _] = request.task.sizes();
    let pretrained = request.pretrained.as_ref();
    if let (Some(chat), Some(pretrained)) = (&request.chat, pretrained) {
        return converse(request, chat, pretrained, inputs, passes, model);
    }
    // It is only for a hint, so a fault in the template's files is no reason to stop.
    let is_chat_model = pretrained.is_some_and(|model| matches!(TemplateSource::find(model), Ok(Some(_))));
    let tokenizer = pretrained.map_or(Ok(None), TokenizerFile::of)?;
    let longest_prompt = config.data.max_length;
    let codec_memory = match &tokenizer {
        Some(file) => Need::Tokenizer.of(file.peak_bytes() + TOKENIZER_CODE),
        None => Need::Vocabulary.of((size_of::<char>() * vocab) as u64),
    };
    let needs = Needs {
        named: vec![inputs.memory, codec_memory],
        // With a step's logits, and the ids of a prompt.
        buffers: PIECE_BYTES + Bytes::new(16 * (vocab + longest_prompt) as u64),
        remedy: (!model.is_recurrent)
            .then_some("a lower --length, or shorter prompts with --set data.max_length=N"),
    };
    request.answer(passes, needs, |predictor, labels, answers| {
        let codec = Codec::open(config, labels, tokenizer)?;
        let new_line = codec.encode("\n", None, vocab).ok().and_then(|ids| ids.last().copied());
        let empty_prompt = pretrained.and_then(Pretrained::start_id).or(new_line).unwrap_or(0);
        let decoder = Decoder::new(request, predictor, model);
        Generator { decoder, codec, vocab, longest_prompt, empty_prompt }.answer_all(
            inputs,
            is_chat_model,
            answers,
        )
    })
}

impl Generator<'_> {
    fn answer_all(&self, mut inputs: Inputs, is_chat_model: bool, answers: &mut Answers) -> Result<()> {
        let mut count = 0;
        while answers.is_read()
            && let Some(mut prompt) = inputs.next()?
        {
            let mut reading = match self.decoder.model.is_recurrent {
                true => self.read_all_but_last(&mut prompt)?,
                false => Reading { unread: self.prompt_ids(&mut prompt)?, ..Reading::default() },
            };
            let mut own_ids = reading.unread.iter().skip(self.codec.start().len());
            if count == 0 && is_chat_model && !own_ids.any(|&id| self.codec.is_special(id)) {
                note(
                    "this model has a chat template, but the prompt is continued as plain text; to ask it something, pass --chat",
                );
            }
            if reading.unread.is_empty() {
                reading.unread.push(self.empty_prompt);
            }
            answers.begin_field("input")?;
            prompt.for_each_piece(|piece| answers.add_text(piece))?;
            answers.begin_field("output")?;
            self.continue_text(reading, count, answers)?;
            answers.end_answer()?;
            count += 1;
        }
        Ok(())
    }

    fn for_each_id(&self, prompt: &mut Text, mut visit: impl FnMut(u32) -> Result<()>) -> Result<()> {
        let shown = prompt.shown.clone();
        let mut before = None;
        prompt.for_each_piece(|piece| {
            let ids = self.codec.encode(piece, before, self.vocab);
            before = piece.chars().next_back();
            ids.map_err(|cause| Error::Input(format!("`{shown}`: {cause}")))?
                .into_iter()
                .try_for_each(&mut visit)
        })
    }

    /// A recurrent model reads a prompt of any length.
    fn read_all_but_last(&self, prompt: &mut Text) -> Result<Reading> {
        let mut reading = Reading::default();
        self.for_each_id(prompt, |id| {
            if let Some(earlier) = reading.unread.pop() {
                self.decoder.read(&[earlier], &mut reading.memory)?;
            }
            reading.unread.push(id);
            Ok(())
        })?;
        Ok(reading)
    }

    /// A transformer's passes were planned for a longest prompt, and an answer to part of one would mislead.
    fn prompt_ids(&self, prompt: &mut Text) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut count = 0;
        self.for_each_id(prompt, |id| {
            count += 1;
            ids.extend((count <= self.longest_prompt).then_some(id));
            Ok(())
        })?;
        if count > self.longest_prompt {
            return Err(prompt.too_long(count, self.longest_prompt));
        }
        self.codec.mark_start(&mut ids);
        Ok(ids)
    }

    fn continue_text(&self, mut reading: Reading, number: u64, answers: &mut Answers) -> Result<()> {
        let mut decode = self.codec.decoder();
        reading.unread.iter().try_for_each(|&id| decode(id).map(drop))?;
        let mut emit = |id| answers.add_text(decode(id)?).map(|()| answers.is_read());
        self.decoder.continue_text(&mut reading, number, &mut emit).map(drop)
    }
}
