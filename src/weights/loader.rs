//! The one way from files to a model's first values, for a trainer and a predictor alike.

use std::path::PathBuf;
use std::rc::Rc;

use super::adapter::AdapterFile;
use super::matching::Matched;
use super::starting::{Origin, Weights};
use super::tuning::{Base, Initial, Tuning};
use crate::checkpoint::{Checkpoint, MODEL, STATE};
use crate::{LoadReport, Parameters, Result};

/// As a builder is told it. A checkpoint comes first, then weights, and else random ones.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loader {
    /// Where to look for `checkpoint`.
    pub checkpoint_path: Option<PathBuf>,
    /// A verified one.
    pub checkpoint: Option<Checkpoint>,
    pub weights: Option<Weights>,
    /// Whether they may lack some parameters, and have any others.
    pub is_partial: bool,
    /// What the model's names start with that theirs do not, with the dot.
    pub prefix: Option<String>,
    pub initial: Initial,
    /// They wait here until the model is built, since a plan gives none.
    pub notices: Vec<String>,
}

impl Loader {
    /// Finds the checkpoint, if one is named. Its state, its weights and these `files` must be whole.
    pub(crate) fn find_checkpoint(&mut self, files: &[&str]) -> Result<Option<Checkpoint>> {
        if let Some(path) = &self.checkpoint_path {
            let files = [&[STATE, MODEL], files].concat();
            self.checkpoint = Some(Checkpoint::find(path, &files, |notice| self.notices.push(notice))?);
        }
        Ok(self.checkpoint.clone())
    }

    /// A checkpoint that holds the model's own weights.
    fn whole_checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref().filter(|checkpoint| !checkpoint.is_adapter())
    }

    /// Opens the checkpoint's adapter or the one to start from, if there is one, and leads it to its base.
    pub(crate) fn open_adapter(&mut self, tuning: &Tuning) -> Result<()> {
        let adapter = match (&self.checkpoint, &tuning.lora) {
            (Some(checkpoint), lora) if checkpoint.is_adapter() || lora.is_some() => {
                AdapterFile::of(checkpoint)?
            }
            (None, Some(lora)) if let Some(path) = &lora.weights => {
                AdapterFile::open(path, |notice| self.notices.push(notice))?
            }
            _ => return Ok(()),
        };
        self.initial.is_strict = self.checkpoint.is_some();
        if let Some(frozen) = &adapter.frozen_weights {
            match &mut self.weights {
                Some(Weights { origin: Origin::Path(path), .. }) if let Some(step) = frozen.step_in(path) => {
                    *path = step
                }
                None if self.initial.is_strict => self.weights = frozen.source.as_ref().map(Weights::from),
                _ => {}
            }
        }
        self.initial.adapter = Some(Rc::new(adapter));
        Ok(())
    }

    /// Lets modules that ask whether a tensor is there see those of the weights.
    pub(crate) fn redeclare(&self, parameters: &mut Rc<Parameters>) -> Result<()> {
        let saved = self.whole_checkpoint().map(|checkpoint| Weights::from(checkpoint.weights_path()));
        let Some(weights) =
            saved.as_ref().or(self.weights.as_ref()).filter(|_| parameters.depend_on_weights())
        else {
            return Ok(());
        };
        let source = weights.source()?;
        let prefix = self.prefix.as_deref();
        Rc::make_mut(parameters).follow_weights(&|name| Matched::has_name(&source, name, prefix.as_slice()))
    }

    /// The parameters that an adapter gives.
    fn supplied(&self) -> Vec<&str> {
        self.initial.adapter.iter().flat_map(|adapter| adapter.names()).collect()
    }

    /// Checks the model's own weights against `parameters`, unless that has been done.
    pub(crate) fn open_base(&mut self, parameters: &Parameters) -> Result<()> {
        let matched = match (self.whole_checkpoint(), &self.weights) {
            _ if matches!(self.initial.base, Base::Weights(_)) => return Ok(()),
            (Some(checkpoint), _) => Matched::exact(&checkpoint.weights_path(), parameters)?,
            (None, Some(Weights { origin: Origin::Expected(dtype), .. })) => {
                self.initial.base = Base::Expected(*dtype);
                return Ok(());
            }
            (None, Some(weights)) => {
                self.initial.base_name.clone_from(&weights.name);
                weights.fit(parameters, self.prefix.as_deref(), self.is_partial, &self.supplied())?
            }
            (None, None) => return Ok(()),
        };
        if self.checkpoint.is_none() {
            self.notices.extend(matched.notices.iter().cloned());
        }
        self.initial.base = Base::Weights(Rc::new(matched));
        Ok(())
    }

    pub(crate) fn report(&self, parameters: &Parameters) -> LoadReport {
        match &self.initial.base {
            Base::Weights(weights) if self.checkpoint.is_none() => {
                weights.report(parameters, &self.supplied())
            }
            _ => LoadReport::default(),
        }
    }
}
