//! `ckpt-train predict`, for a language model: continues each prompt, and prints as it goes.

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::Path;

use candle_core::Tensor;
use serde_json::json;

use super::args::{Flags, Sampling};
use super::job;
use super::output::{note, print_json};
use super::predict::Inputs;
use super::start::Saved;
use crate::checkpoint::MODEL;
use crate::config::Pretrained;
use crate::data::Codec;
use crate::models::char_rnn::CharRnn;
use crate::models::llama;
use crate::random::Key;
use crate::text::excerpt;
use crate::train::{Inference, Limits};
use crate::{Bytes, Error, Result, device};

/// Room for a prompt's ids and for its pieces inside the tokenizer.
const PROMPT_BYTES: Bytes = Bytes::mib(2);
/// What `--json` holds for a token, in the text, the report and its printed form.
const JSON_BYTES_PER_TOKEN: u64 = 64;

struct Writer {
    inference: Inference,
    codec: Codec,
    /// `None` for a transformer.
    recurrent: Option<CharRnn>,
    vocab: usize,
    longest_prompt: usize,
    /// What an empty prompt is taken to be.
    start: u32,
    ends: Vec<u32>,
    length: usize,
    temperature: f64,
}

pub(super) fn run(
    saved: &Saved,
    vocab: usize,
    mut inputs: Inputs,
    sampling: Sampling,
    flags: &Flags,
) -> Result<()> {
    let (config, labels) = (saved.config(flags)?, saved.labels()?);
    let pretrained = config.model.pretrained()?;
    pretrained
        .iter()
        .flat_map(|model| &model.notices)
        .for_each(|notice| note(format_args!("note: {notice}")));
    let (recurrent, longest_prompt, passes) = match &pretrained {
        Some(model) => {
            (None, config.data.max_length, model.sizes.passes(config.data.max_length, sampling.length)?)
        }
        None => (Some(job::char_rnn(&config, vocab)), usize::MAX, job::char_rnn(&config, vocab).passes()?),
    };
    let gathered = if flags.json { JSON_BYTES_PER_TOKEN.saturating_mul(sampling.length as u64) } else { 0 };
    let limits = Limits {
        device: &device::select(&flags.device)?,
        budget: config.plan.budget(),
        reserve: Codec::peak_bytes(pretrained.as_ref())
            + PROMPT_BYTES
            + Bytes::new(gathered)
            + Bytes::new(16 * vocab as u64),
        already_used: saved.label_parsing_bytes(),
        remedy: "a lower --length, or shorter prompts with --set data.max_length=N",
    };
    let inference = Inference::load(&saved.checkpoint.path().join(MODEL), passes, &limits)?;
    let codec = Codec::open(&config, &labels, pretrained.as_ref())?;
    let new_line = codec.encode("\n", None, vocab).ok().and_then(|ids| ids.last().copied());
    let writer = Writer {
        start: pretrained.as_ref().and_then(Pretrained::start_id).or(new_line).unwrap_or(0),
        ends: pretrained.as_ref().map(Pretrained::end_ids).unwrap_or_default(),
        length: sampling.length,
        // A small recurrent model that always takes the likeliest character soon repeats itself.
        temperature: sampling.temperature.unwrap_or(if recurrent.is_some() { 0.8 } else { 0.0 }),
        inference,
        codec,
        recurrent,
        vocab,
        longest_prompt,
    };

    let (mut answers, mut count) = (Vec::new(), 0);
    while let Some(prompt) = inputs.take(1)?.pop() {
        let (ids, prompt) = (writer.encode(&prompt)?, prompt.to_string_lossy());
        let key = Key::new(config.seed).named("sampling").child(count);
        count += 1;
        if flags.json {
            let mut output = String::new();
            writer.write(&ids, key, |text| {
                output += text;
                Ok(true)
            })?;
            answers.push(json!({ "input": prompt, "output": output }));
        } else if !(show(&prompt)? && writer.write(&ids, key, show)? && show("\n")?) {
            return Ok(());
        }
    }
    if !flags.json {
        return Ok(());
    }
    let checkpoint = saved.checkpoint.path().display().to_string();
    print_json(
        &json!({ "checkpoint": checkpoint, "peak_bytes": writer.inference.peak(), "predictions": answers }),
    )
}

/// False once nobody is reading.
fn show(text: &str) -> Result<bool> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).map_err(Error::io(Path::new("standard output"))),
    }
}

impl Writer {
    /// Never empty.
    fn encode(&self, prompt: &OsString) -> Result<Vec<u32>> {
        let shown = excerpt(&prompt.to_string_lossy());
        let ids = prompt.to_str().ok_or_else(|| "this is not UTF-8; convert it first".into());
        let ids = ids.and_then(|text| self.codec.encode(text, None, self.vocab));
        let mut ids = ids.map_err(|cause| Error::Input(format!("`{shown}`: {cause}")))?;
        if ids.len() > self.longest_prompt {
            let longest = self.longest_prompt;
            note(format_args!(
                "note: only the last {longest} tokens of `{shown}` are read; --set data.max_length=N allows more"
            ));
            ids.drain(..ids.len() - longest);
        }
        Ok(if ids.is_empty() { vec![self.start] } else { ids })
    }

    fn logits_after(&self, ids: &[u32], memory: &mut Vec<Tensor>) -> Result<Vec<f32>> {
        let logits = match self.recurrent {
            None => llama::next(&self.inference, ids, memory)?,
            Some(model) => {
                let (&last, earlier) = ids.split_last().unwrap_or((&self.start, &[]));
                earlier.iter().try_for_each(|&id| model.next(&self.inference, id, memory).map(drop))?;
                model.next(&self.inference, last, memory)?
            }
        };
        Ok(logits.flatten_all()?.to_vec1()?)
    }

    /// Gives `emit` the continuation piece by piece. False if `emit` has had enough.
    fn write(&self, prompt: &[u32], key: Key, mut emit: impl FnMut(&str) -> Result<bool>) -> Result<bool> {
        let (mut decode, mut memory, mut ids) = (self.codec.decoder(), Vec::new(), prompt.to_vec());
        prompt.iter().try_for_each(|&id| decode(id).map(drop))?;
        for step in 0..self.length {
            let id =
                sample(&self.logits_after(&ids, &mut memory)?, self.temperature, key.uniform(step as u64));
            if self.ends.contains(&id) {
                break;
            }
            if !emit(&decode(id)?)? {
                return Ok(false);
            }
            ids = vec![id];
        }
        Ok(true)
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
    let passes = |weight: f64| {
        left -= weight;
        left < 0.0
    };
    { weights }.position(passes).unwrap_or(best) as u32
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
