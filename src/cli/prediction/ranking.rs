//! A classifier's answer: the likeliest classes, by their logits.

use serde::{Serialize, Serializer};

use super::answers::Answers;
use crate::Result;
use crate::cli::output::one_line;
use crate::data::Labels;

#[derive(Serialize)]
struct Ranked {
    class: String,
    index: usize,
    probability: f64,
    logit: f64,
}

/// It serialises one class at a time, since `--top` may ask for a million.
pub(super) struct Ranking<'a> {
    pub logits: &'a [f32],
    pub labels: &'a Labels,
    pub top: usize,
}

impl Ranking<'_> {
    /// Gives this as the answer to `input`.
    pub(super) fn answer(self, input: &str, answers: &mut Answers) -> Result<()> {
        #[derive(Serialize)]
        struct Answer<'a> {
            input: &'a str,
            classes: Ranking<'a>,
        }
        if answers.is_json {
            return answers.add_json(&Answer { input, classes: self });
        }
        answers.add_text(one_line(input))?;
        for Ranked { class, probability, .. } in self.likeliest() {
            answers.add_text(format_args!("\n  {:6.2}%  {}", 100.0 * probability, one_line(class)))?;
        }
        answers.end_answer()
    }

    /// The likeliest first.
    fn likeliest(&self) -> impl Iterator<Item = Ranked> {
        let Self { logits, labels, top } = *self;
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weight = move |class: usize| f64::from(logits[class] - highest).exp();
        let total: f64 = (0..logits.len()).map(weight).sum();
        let mut classes: Vec<usize> = (0..logits.len()).collect();
        classes.sort_unstable_by(|&a, &b| logits[b].total_cmp(&logits[a]).then(a.cmp(&b)));
        classes.into_iter().take(top).map(move |index| Ranked {
            class: labels.class_name(index),
            index,
            probability: weight(index) / total,
            logit: logits[index].into(),
        })
    }
}

impl Serialize for Ranking<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.likeliest())
    }
}
