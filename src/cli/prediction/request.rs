//! A checkpoint that is about to answer: nothing large is read from it until the budget is known to hold it.

use candle_core::Device;

use super::answers::Answers;
use crate::checkpoint::{Checkpoint, LABELS, MODEL};
use crate::config::{Config, Pretrained};
use crate::data::{Labels, Task};
use crate::train::{ForwardPass, HostUse, Inference, Limits, Part};
use crate::{Bytes, Result};

pub(in crate::cli) struct Request<'a> {
    pub checkpoint: &'a Checkpoint,
    pub task: Task,
    /// The config as it was saved.
    pub trained_with: &'a Config,
    /// The same, under this command's flags.
    pub config: Config,
    pub pretrained: Option<Pretrained>,
    /// A bound on the memory that reading the checkpoint's labels takes.
    pub label_parsing: Part,
    pub device: Device,
    pub is_json: bool,
    /// `--top`, `--length` and `--temperature`.
    pub top: usize,
    pub length: usize,
    pub temperature: Option<f64>,
}

/// What a kind of prediction needs of the host's memory, beside its labels.
pub(super) struct Needs<'a> {
    pub named: Vec<Part>,
    pub buffers: Bytes,
    /// What the user can do to make the model's passes smaller.
    pub remedy: Option<&'a str>,
}

pub(super) struct Loaded {
    pub inference: Inference,
    pub labels: Labels,
    pub answers: Answers,
}

impl Request<'_> {
    /// Afterwards the checkpoint's files are no longer needed, and its run may delete them.
    pub(super) fn load(&self, passes: Vec<ForwardPass>, needs: Needs) -> Result<Loaded> {
        // They are parsed beside the weights.
        let running = [needs.named, vec![self.label_parsing]].concat();
        let limits = Limits {
            device: &self.device,
            budget: self.config.plan.budget(),
            reserve: needs.buffers + running.iter().map(|part| part.bytes).sum(),
            host: HostUse { running, ..HostUse::default() },
            remedy: needs.remedy,
        };
        let folder = self.checkpoint.path();
        let inference = Inference::load(&folder.join(MODEL), passes, &limits)?;
        let labels = self.checkpoint.json(LABELS)?;
        self.checkpoint.release();
        Ok(Loaded { inference, labels, answers: Answers::new(folder.display().to_string(), self.is_json) })
    }
}
