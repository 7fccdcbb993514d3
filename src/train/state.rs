//! A trainer's part of `checkpoint.json`.

use serde::{Deserialize, Serialize};

use super::progress::Progress;
use crate::checkpoint::Checkpoint;
use crate::engine::Schedule;
use crate::error::shown;
use crate::weights::FrozenWeights;
use crate::{Error, Optimizer, ParameterGroup, Quantize, Result};

/// What a checkpoint says of the trainer that saved it.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedState {
    /// The number of the checkpoint's format.
    pub format: u64,
    /// The program and its version.
    pub written_by: String,
    /// With the step, this is all the random state there is.
    pub seed: u64,
    pub(super) progress: Progress,
    /// Its kind. Some checkpoints of format 1 have none.
    pub(super) optimizer: Option<String>,
    /// Of a LoRA checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frozen_weights: Option<FrozenWeights>,
    /// What [`Trainer::set_learning_rate`](crate::Trainer::set_learning_rate) has put in place of the schedule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) learning_rate: Option<f64>,
    /// How the frozen matrices were held. An older checkpoint does not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantize: Option<Quantize>,
    /// An older checkpoint does not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) groups: Option<Vec<ParameterGroup>>,
    /// For people, but for the number of processes.
    pub plan: serde_json::Value,
    /// Untyped, so that a release whose schedules differ plans again rather than fails.
    pub(super) schedule: serde_json::Value,
}

/// A word in the config that the command has always saved.
fn in_config(checkpoint: &Checkpoint, pointer: &str) -> Option<String> {
    let whole: serde_json::Value = checkpoint.state().ok()?;
    Some(whole["config"].pointer(pointer)?.as_str()?.to_owned())
}

impl SavedState {
    /// Fails if the checkpoint is damaged, or of a later format.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let mut state: Self = checkpoint.state()?;
        state.quantize = state.quantize.or_else(|| in_config(checkpoint, "/model/quantize")?.parse().ok());
        let Progress { steps, updates, scaler } = state.progress;
        if updates > steps || !scaler.is_sound() {
            return Err(Error::in_file(checkpoint.path(), "its steps or its loss scale are impossible"));
        }
        Ok(state)
    }

    /// How many it was planned for.
    pub(crate) fn processes(&self) -> usize {
        self.plan["processes"].as_u64().map_or(1, |count| count as usize)
    }

    /// Those that were skipped included.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// The steps that changed the weights.
    pub fn updates(&self) -> u64 {
        self.progress.updates
    }

    /// The rows in each micro-batch, if its batches were cut.
    pub fn micro_batch_rows(&self) -> Option<usize> {
        self.schedule()?.micro_rows
    }

    pub(crate) fn schedule(&self) -> Option<Schedule> {
        Schedule::deserialize(&self.schedule).ok()
    }

    /// How to hold the frozen matrices that `checkpoint` was trained on. Refuses any other way that is `asked` for.
    pub(crate) fn quantize(
        &self,
        checkpoint: &Checkpoint,
        asked: Option<Quantize>,
    ) -> Result<Option<Quantize>> {
        match self.quantize.zip(asked) {
            Some((saved, asked)) if saved != asked => Err(Error::in_file(
                checkpoint.path(),
                format!(
                    "it was trained with quantize = {saved}, so {asked} would give another model; \
                     leave `quantize` out, and the checkpoint's is used"
                ),
            )),
            _ => Ok(asked.or(self.quantize)),
        }
    }

    /// Refuses another kind of optimizer than the one that saved `checkpoint`. Gives a notice if that is unknown.
    pub(super) fn check_optimizer(
        &self,
        checkpoint: &Checkpoint,
        optimizer: &Optimizer,
    ) -> Result<Option<String>> {
        let kind = optimizer.kind().to_string();
        match self.optimizer.clone().or_else(|| in_config(checkpoint, "/optimizer/kind")) {
            Some(saved) if saved == kind => Ok(None),
            Some(saved) => Err(Error::in_file(
                checkpoint.path(),
                format!(
                    "it was saved by the optimizer {saved}, and cannot be resumed by {kind}; \
                     to start a new run from its weights, give it to TrainerBuilder::weights"
                ),
            )),
            None => Ok(Some(format!(
                "{} does not say which optimizer saved it, so its state is taken for {kind}'s",
                shown(checkpoint.path())
            ))),
        }
    }
}
