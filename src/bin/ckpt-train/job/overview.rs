//! The job in a few lines, with which `plan` and `train` open.

use std::fmt;

use ckpt_train::{Decay, OptimizerKind, Plan};
use serde::Serialize;

use super::Job;
use crate::config::{DataKind, Example};
use crate::terminal::output::one_line;

/// What `--json` prints as `job`.
#[derive(Serialize)]
pub(crate) struct Overview {
    model: &'static str,
    weights: Option<String>,
    device: String,
    data: DataKind,
    rows: u64,
    validation_rows: u64,
    /// In the training rows, where the reader has counted them.
    tokens: Option<u64>,
    max_length: Option<usize>,
    batch_size: usize,
    steps: u64,
    epochs: f64,
    parameters: u64,
    trained_parameters: u64,
    optimizer: OptimizerKind,
    lr: f64,
    schedule: Decay,
    warmup_steps: u64,
    clip_norm: Option<f64>,
    /// The keys of those above that the config left to the job.
    defaults: Vec<&'static str>,
}

const SHOWN_KEYS: [&str; 10] = [
    "model.kind",
    "data.kind",
    "data.max_length",
    "data.batch_size",
    "train.epochs",
    "optimizer.kind",
    "optimizer.lr",
    "optimizer.schedule",
    "optimizer.warmup_steps",
    "optimizer.clip_norm",
];

impl Overview {
    pub(crate) fn of(job: &Job, plan: &Plan) -> Self {
        let config = &job.config;
        let [rows, validation_rows] = job.data.examples();
        let max_length = (config.model.kind.example != Example::Image).then_some(config.data.max_length);
        let is_default =
            |key: &&str| config.unset.has(key) && (*key != "data.max_length" || max_length.is_some());
        Self {
            model: config.model.kind.name,
            weights: config.model.weights.clone(),
            device: job.device_name(),
            data: config.data.kind,
            rows,
            validation_rows,
            tokens: job.data.tokens(),
            max_length,
            batch_size: config.data.batch_size,
            steps: job.steps(),
            epochs: job.steps() as f64 / job.data.batches_per_epoch() as f64,
            parameters: plan.parameters(),
            trained_parameters: plan.trained_parameters(),
            optimizer: config.optimizer.kind,
            lr: job.optimizer().top_rate(),
            schedule: config.optimizer.schedule,
            warmup_steps: config.optimizer.warmup_steps,
            clip_norm: config.optimizer.clip_norm,
            defaults: SHOWN_KEYS.into_iter().filter(is_default).collect(),
        }
    }

    /// `value`, with a star if it is the default of `key`.
    fn starred(&self, key: &str, value: impl fmt::Display) -> String {
        format!("{value}{}", if self.defaults.contains(&key) { "*" } else { "" })
    }
}

/// With a comma between thousands.
fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weights = self.weights.as_ref().map_or("random weights".into(), one_line);
        writeln!(f, "job:  {} on {}, from {weights}", self.starred("model.kind", self.model), self.device)?;

        write!(f, "      data: {}, {} rows", self.starred("data.kind", self.data), grouped(self.rows))?;
        if let Some(tokens) = self.tokens {
            write!(f, ", {} tokens", grouped(tokens))?;
        }
        if let Some(length) = self.max_length {
            write!(f, ", at most {} tokens a row", self.starred("data.max_length", length))?;
        }
        writeln!(f, "; {} rows to validate on", grouped(self.validation_rows))?;

        writeln!(
            f,
            "      run: {} steps, {} epochs, batches of {}; it trains {} of {} parameters",
            grouped(self.steps),
            self.starred("train.epochs", (self.epochs * 100.0).round() / 100.0),
            self.starred("data.batch_size", self.batch_size),
            grouped(self.trained_parameters),
            grouped(self.parameters),
        )?;

        write!(
            f,
            "      optimizer: {} at a rate of {}, schedule {}, {} warm-up steps",
            self.starred("optimizer.kind", self.optimizer),
            self.starred("optimizer.lr", self.lr),
            self.starred("optimizer.schedule", self.schedule),
            self.starred("optimizer.warmup_steps", self.warmup_steps),
        )?;
        if let Some(norm) = self.clip_norm {
            write!(f, ", clipped to {}", self.starred("optimizer.clip_norm", norm))?;
        }
        if self.defaults.is_empty() { Ok(()) } else { write!(f, "\n      * marks a default") }
    }
}
