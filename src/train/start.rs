//! What a trainer's weights start from.

use std::path::PathBuf;
use std::rc::Rc;

use super::state::State;
use crate::checkpoint::{Checkpoint, MODEL, OPTIMIZER, STATE, Weights};
use crate::{Parameters, Result};

/// As a builder is told it. Resuming comes first, then weights, and else random ones.
#[derive(Clone, Debug, Default)]
pub(crate) struct Start {
    /// Where to look for `checkpoint`.
    pub resume_from: Option<PathBuf>,
    /// A verified one.
    pub checkpoint: Option<Checkpoint>,
    pub weights_path: Option<PathBuf>,
    /// Already fitted to the model, in place of `weights_path`.
    pub weights: Option<Rc<Weights>>,
    /// What was passed over on the way.
    pub notices: Vec<String>,
}

impl Start {
    /// Finds the checkpoint to resume, if one is named, and gives its state.
    pub(super) fn find_checkpoint(&mut self) -> Result<Option<State>> {
        let Some(path) = &self.resume_from else { return Ok(None) };
        let passed_over = |damage| self.notices.push(format!("{damage}; falling back to the one before"));
        let checkpoint = Checkpoint::find(path, &[STATE, MODEL, OPTIMIZER], passed_over)?;
        State::read(self.checkpoint.insert(checkpoint)).map(Some)
    }

    /// Lets modules that ask whether a tensor is there see those of the weights.
    pub(super) fn redeclare(&self, parameters: &mut Rc<Parameters>) -> Result<()> {
        let saved = self.checkpoint.as_ref().map(|checkpoint| checkpoint.path().join(MODEL));
        let Some(path) = saved.or(self.weights_path.clone()).filter(|_| parameters.depend_on_weights())
        else {
            return Ok(());
        };
        let is_stored = Weights::has_name(&path)?;
        Rc::make_mut(parameters).follow_weights(&is_stored)
    }

    /// The weights to load, unless the run resumes or starts at random.
    pub(super) fn take_weights(&mut self, parameters: &Parameters) -> Result<Option<Rc<Weights>>> {
        match (self.weights.take(), &self.weights_path) {
            _ if self.checkpoint.is_some() => Ok(None),
            (None, Some(path)) => Ok(Some(Rc::new(Weights::open(path, parameters, None)?))),
            (fitted, _) => Ok(fitted),
        }
    }
}
