//! Draws a language model's tokens, one after another.

use candle_core::Tensor;
use ckpt_train::random::Key;
use ckpt_train::{Predictor, Result};

use super::request::Request;
use crate::args::Sampling;
use crate::config::Pretrained;

/// The most ids that a transformer is given at once after its first pass.
pub(crate) const CHUNK: usize = 64;

/// From some ids to the logits after them. The tensors are the model's memory of the text before, and start empty.
type Next<'a> = &'a dyn Fn(&Predictor, &[u32], &mut Vec<Tensor>) -> Result<Tensor>;

/// A network that continues a text.
pub(crate) struct LanguageModel<'a> {
    pub next: Next<'a>,
    /// A recurrent model is given one id at a time, of a prompt of any length. A transformer is given a
    /// prompt of up to `data.max_length` ids at once.
    pub is_recurrent: bool,
    pub default_temperature: f64,
}

/// A model that has read some of a text.
#[derive(Default)]
pub(super) struct Reading {
    /// Its recurrent state, or its keys and values.
    pub memory: Vec<Tensor>,
    /// The ids that it reads next.
    pub unread: Vec<u32>,
}

pub(super) struct Decoder<'a> {
    predictor: &'a Predictor,
    pub model: LanguageModel<'a>,
    /// The ids that end a text.
    pub ends: Vec<u32>,
    pub length: usize,
    temperature: f64,
    top_p: f64,
    key: Key,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(request: &Request, predictor: &'a Predictor, model: LanguageModel<'a>) -> Self {
        let Sampling { length, temperature, top_p } = request.sampling;
        // At a temperature of zero, a share of the probability would mean nothing.
        let samples_unasked = top_p.is_some() && model.default_temperature == 0.0;
        let usual = if samples_unasked { 1.0 } else { model.default_temperature };
        Self {
            ends: request.pretrained.as_ref().map(Pretrained::end_ids).unwrap_or_default(),
            length,
            temperature: temperature.unwrap_or(usual),
            top_p: top_p.unwrap_or(1.0),
            key: Key::new(request.config.seed).named("sampling"),
            predictor,
            model,
        }
    }

    /// Has the model read `ids`, and gives the logits after them.
    pub(super) fn read(&self, ids: &[u32], memory: &mut Vec<Tensor>) -> Result<Tensor> {
        (self.model.next)(self.predictor, ids, memory)
    }

    /// Gives `emit` each new id until it returns false. `reading` has an unread id: exactly one, if the model is
    /// recurrent. `number` tells this text's draws from the others'. False if the text ran out of length.
    pub(super) fn continue_text(
        &self,
        reading: &mut Reading,
        number: u64,
        emit: &mut dyn FnMut(u32) -> Result<bool>,
    ) -> Result<bool> {
        let key = self.key.child(number);
        for step in 0..self.length {
            let unread = std::mem::take(&mut reading.unread);
            let mut logits = self.read(&unread, &mut reading.memory)?.flatten_all()?.to_vec1()?;
            keep_likeliest(&mut logits, self.temperature, self.top_p);
            let id = sample(&logits, self.temperature, key.uniform(step as u64));
            if self.ends.contains(&id) {
                return Ok(true);
            }
            reading.unread.push(id);
            if !emit(id)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Rules out all but the fewest likeliest ids whose tempered probabilities reach `share`.
fn keep_likeliest(logits: &mut [f32], temperature: f64, share: f64) {
    if share >= 1.0 || temperature == 0.0 {
        return;
    }
    let mut order: Vec<u32> = (0..logits.len() as u32).collect();
    order.sort_unstable_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]).then(a.cmp(&b)));
    let best = logits[order[0] as usize];
    let weight = |logit: f32| (f64::from(logit - best) / temperature).exp();
    let mut left = share * logits.iter().map(|&logit| weight(logit)).sum::<f64>();
    for id in order {
        let logit = &mut logits[id as usize];
        if left <= 0.0 {
            *logit = f32::NEG_INFINITY;
        }
        left -= weight(*logit);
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

    #[test]
    fn top_p_keeps_the_fewest_ids_that_reach_it() {
        for (share, expected) in [(0.01, [0, 1, 0]), (0.59, [0, 1, 0]), (0.61, [0, 1, 1]), (0.95, [1, 1, 1])]
        {
            let mut logits = [1f32, 6.0, 3.0].map(f32::ln);
            keep_likeliest(&mut logits, 1.0, share);
            assert_eq!(logits.map(|logit| u8::from(logit.is_finite())), expected, "{share}");
        }
    }
}
