//! What a trainer's weights start from.

use std::path::PathBuf;
use std::rc::Rc;

use super::state::State;
use super::tuning::{Base, Initial, Tuning};
use crate::checkpoint::{AdapterFile, Checkpoint, MODEL, OPTIMIZER, STATE, Weights};
use crate::{Error, Parameters, Result};

/// As a builder is told it. Resuming comes first, then weights, and else random ones.
#[derive(Clone, Debug, Default)]
pub(crate) struct Start {
    /// Where to look for `checkpoint`.
    pub resume_from: Option<PathBuf>,
    /// A verified one.
    pub checkpoint: Option<Checkpoint>,
    /// Opened if `initial` has no base yet.
    pub weights_path: Option<PathBuf>,
    pub initial: Initial,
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

    /// A checkpoint that holds the model's own weights.
    fn whole_checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref().filter(|checkpoint| !checkpoint.is_adapter())
    }

    /// Opens the adapter to resume or to start from, if there is one.
    pub(super) fn open_adapter(&mut self, tuning: &Tuning) -> Result<()> {
        let passed_over = |damage| self.notices.push(format!("{damage}; trying the one before"));
        let adapter = match (&self.checkpoint, &tuning.lora) {
            (Some(checkpoint), lora) if checkpoint.is_adapter() || lora.is_some() => {
                AdapterFile::of(checkpoint)?
            }
            (None, Some(lora)) if let Some(path) = &lora.weights => AdapterFile::open(path, passed_over)?,
            _ => return Ok(()),
        };
        self.initial.is_strict = self.checkpoint.is_some();
        if self.initial.is_strict && matches!(self.initial.base, Base::Random) && self.weights_path.is_none()
        {
            let source = adapter.frozen_weights.as_ref().and_then(|weights| weights.source.as_ref());
            self.weights_path = source.map(PathBuf::from);
        }
        self.initial.adapter = Some(Rc::new(adapter));
        Ok(())
    }

    /// Lets modules that ask whether a tensor is there see those of the weights.
    pub(super) fn redeclare(&self, parameters: &mut Rc<Parameters>) -> Result<()> {
        let saved = self.whole_checkpoint().map(Checkpoint::weights_path);
        let Some(path) = saved.or(self.weights_path.clone()).filter(|_| parameters.depend_on_weights())
        else {
            return Ok(());
        };
        let is_stored = Weights::has_name(&path)?;
        Rc::make_mut(parameters).follow_weights(&is_stored)
    }

    /// Checks the file of the model's own weights against `parameters`, unless that has been done.
    pub(super) fn open_base(&mut self, parameters: &Parameters) -> Result<()> {
        let weights = match (self.whole_checkpoint(), &self.weights_path) {
            _ if matches!(self.initial.base, Base::Weights(_)) => return Ok(()),
            (Some(checkpoint), _) => Weights::exact(&checkpoint.weights_path(), parameters)?,
            (None, Some(path)) => {
                let supplied: Vec<&str> =
                    self.initial.adapter.iter().flat_map(|adapter| adapter.names()).collect();
                let absolute = std::path::absolute(path).map_err(Error::io(path))?;
                self.initial.base_name = Some(absolute.to_string_lossy().into());
                Weights::open_except(path, parameters, &supplied)?
            }
            (None, None) => return Ok(()),
        };
        self.initial.base = Base::Weights(Rc::new(weights));
        Ok(())
    }
}
