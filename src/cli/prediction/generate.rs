//! `ckpt-train predict`, for a language model: continues each prompt, and prints as it goes.

use std::collections::VecDeque;

use candle_core::Tensor;

use super::answers::Answers;
use super::inputs::{Inputs, Text};
use super::request::{Loaded, Needs, Request};
use crate::cli::output::note;
use crate::config::{Config, Pretrained};
use crate::data::{Codec, Need, TOKENIZER_CODE, TokenizerFile};
use crate::random::Key;
use crate::train::{ForwardPass, Inference};
use crate::{Bytes, Error, Result};

/// Room for one piece of a prompt: as it came, as ids, and as it is printed.
const PIECE_BYTES: Bytes = Bytes::mib(1);

/// From some ids to the logits after them. The tensors are the model's memory of the text before, and start empty.
type Next<'a> = &'a dyn Fn(&Inference, &[u32], &mut Vec<Tensor>) -> Result<Tensor>;

/// A network that continues a text.
pub(in crate::cli) struct LanguageModel<'a> {
    pub next: Next<'a>,
    /// A recurrent model is given one id at a time, of a prompt of any length. A transformer is given the
    /// last `data.max_length` ids of a prompt at once.
    pub is_recurrent: bool,
    pub default_temperature: f64,
}

struct Generator<'a> {
    inference: Inference,
    codec: Codec,
    model: LanguageModel<'a>,
    vocab: usize,
    /// Of a transformer, in tokens.
    longest_prompt: usize,
    /// What a prompt with no tokens at all is taken to be.
    empty_prompt: u32,
    ends: Vec<u32>,
    length: usize,
    temperature: f64,
}

/// A model that has read some of a text.
#[derive(Default)]
struct Reading {
    /// Its recurrent state, or its keys and values.
    memory: Vec<Tensor>,
    /// The ids that it reads next.
    unread: Vec<u32>,
}

/// `passes` are what `model` runs.
pub(in crate::cli) fn generate(
    request: &Request,
    inputs: Inputs,
    passes: Vec<ForwardPass>,
    model: LanguageModel,
) -> Result<()> {
    let config = &request.config;
    let [vocab, _] = request.task.sizes();
    let pretrained = request.pretrained.as_ref();
    let tokenizer = pretrained.and_then(Pretrained::tokenizer_file);
    let tokenizer = tokenizer.map(TokenizerFile::measure).transpose()?;
    let longest_prompt = config.data.max_length;
    let codec_memory = match &tokenizer {
        Some(file) => Need::Tokenizer.of(file.peak_bytes() + TOKENIZER_CODE),
        None => Need::Vocabulary.of((size_of::<char>() * vocab) as u64),
    };
    let needs = Needs {
        named: vec![inputs.memory, codec_memory],
        // With a step's logits, and the ids of a prompt's end.
        buffers: PIECE_BYTES + Bytes::new(16 * (vocab + longest_prompt) as u64),
        remedy: (!model.is_recurrent)
            .then_some("a lower --length, or shorter prompts with --set data.max_length=N"),
    };
    let Loaded { inference, labels, mut answers } = request.load(passes, needs)?;

    let codec = Codec::open(config, &labels, tokenizer)?;
    let new_line = codec.encode("\n", None, vocab).ok().and_then(|ids| ids.last().copied());
    let generator = Generator {
        empty_prompt: pretrained.and_then(Pretrained::start_id).or(new_line).unwrap_or(0),
        ends: pretrained.map(Pretrained::end_ids).unwrap_or_default(),
        length: request.length,
        temperature: request.temperature.unwrap_or(model.default_temperature),
        inference,
        codec,
        model,
        vocab,
        longest_prompt,
    };
    let outcome = generator.answer_all(inputs, config, &mut answers);
    answers.finish(outcome, generator.inference.peak())
}

impl Generator<'_> {
    fn answer_all(&self, mut inputs: Inputs, config: &Config, answers: &mut Answers) -> Result<()> {
        let mut count = 0;
        while answers.is_read()
            && let Some(line) = inputs.next()?
        {
            let mut prompt = line.into_text(&config.data)?;
            let mut reading = match self.model.is_recurrent {
                true => self.read_all_but_last(&mut prompt)?,
                false => Reading { unread: self.last_ids(&mut prompt)?, ..Reading::default() },
            };
            if reading.unread.is_empty() {
                reading.unread.push(self.empty_prompt);
            }
            answers.begin_field("input")?;
            prompt.for_each_piece(|piece| answers.add_text(piece))?;
            answers.begin_field("output")?;
            self.continue_text(reading, Key::new(config.seed).named("sampling").child(count), answers)?;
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
                (self.model.next)(&self.inference, &[earlier], &mut reading.memory)?;
            }
            reading.unread.push(id);
            Ok(())
        })?;
        Ok(reading)
    }

    /// As much of a prompt's end as a transformer reads, after the tokenizer's start ids.
    fn last_ids(&self, prompt: &mut Text) -> Result<Vec<u32>> {
        let mut last = VecDeque::new();
        let mut is_cut = false;
        self.for_each_id(prompt, |id| {
            if last.len() == self.longest_prompt {
                last.pop_front();
                is_cut = true;
            }
            last.push_back(id);
            Ok(())
        })?;
        let mut ids = Vec::from(last);
        let start = self.codec.start().len();
        if start < self.longest_prompt {
            if is_cut {
                ids.drain(..start);
            }
            self.codec.mark_start(&mut ids);
        }
        if is_cut {
            note(format_args!(
                "note: only the last {} tokens of `{}` are read; --set data.max_length=N allows more",
                self.longest_prompt, prompt.shown
            ));
        }
        Ok(ids)
    }

    /// `reading` has an unread id: exactly one, if the model is recurrent.
    fn continue_text(&self, mut reading: Reading, key: Key, answers: &mut Answers) -> Result<()> {
        let mut decode = self.codec.decoder();
        reading.unread.iter().try_for_each(|&id| decode(id).map(drop))?;
        for step in 0..self.length {
            let logits = (self.model.next)(&self.inference, &reading.unread, &mut reading.memory)?;
            let id = sample(&logits.flatten_all()?.to_vec1()?, self.temperature, key.uniform(step as u64));
            if self.ends.contains(&id) || !answers.is_read() {
                break;
            }
            answers.add_text(decode(id)?)?;
            reading.unread = vec![id];
        }
        Ok(())
    }
}

/// The id at which the running sum of the probabilities passes `draw`; at a temperature of zero, the likeliest.
fn sample(logits: &[f32], temperature: f64, draw: f32) -> u32 {
    let best = (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
    if temperature == 0.0 {
        return best as u32;
    }
    let weights = logits.iter().map(|logit| (f64::from(logit - logits[best]) / temperature).exp());
    let mut left = f64::from(draw) * weights.clone().sum::<f64>();
    for (id, weight) in weights.enumerate() {
        left -= weight;
        if left < 0.0 {
            return id as u32;
        }
    }
    best as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_drawn_in_proportion_to_their_tempered_probabilities() {
        let logits = [1f32, 3.0, 0.0].map(f32::ln);
        for (temperature, expected) in [(1.0, [25, 75, 0]), (0.5, [10, 90, 0]), (0.0, [0, 100, 0])] {
            let mut counts = [0; 3];
            (0..100)
                .for_each(|i| counts[sample(&logits, temperature, (i as f32 + 0.5) / 100.0) as usize] += 1);
            assert_eq!(counts, expected);
        }
    }
}
