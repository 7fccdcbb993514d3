//! What a trainer's weights start from.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, PoisonError};

use candle_core::Tensor;
use candle_nn::VarMap;

use super::state::State;
use super::tuning::{Base, Initial, Tuning};
use crate::checkpoint::{AdapterFile, Checkpoint, Conventions, MODEL, OPTIMIZER, STATE, Source, Weights};
use crate::{Error, LoadReport, Parameters, Result};

/// Where the user has starting weights.
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Path(PathBuf),
    Variables(Vec<(String, Tensor)>),
}

impl Origin {
    pub(super) fn variables(variables: &VarMap) -> Self {
        let all = variables.data().lock().unwrap_or_else(PoisonError::into_inner);
        Self::Variables(
            all.iter().map(|(name, variable)| (name.clone(), variable.as_detached_tensor())).collect(),
        )
    }

    fn open(&self) -> Result<Source> {
        match self {
            Self::Path(path) => Source::open(path),
            Self::Variables(tensors) => Ok(Source::in_memory(tensors)),
        }
    }
}

/// As a builder is told it. Resuming comes first, then weights, and else random ones.
#[derive(Clone, Debug, Default)]
pub(crate) struct Start {
    /// Where to look for `checkpoint`.
    pub resume_from: Option<PathBuf>,
    /// A verified one.
    pub checkpoint: Option<Checkpoint>,
    /// Opened if `initial` has no base yet.
    pub origin: Option<Origin>,
    /// Whether it may lack some parameters, and have any others.
    pub is_partial: bool,
    /// What the model's names start with that its names do not, with the dot.
    pub prefix: Option<String>,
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
        if let Some(frozen) = &adapter.frozen_weights {
            match &mut self.origin {
                Some(Origin::Path(path)) => frozen.step_in(path).into_iter().for_each(|step| *path = step),
                None if self.initial.is_strict && matches!(self.initial.base, Base::Random) => {
                    self.origin = frozen.source.as_ref().map(|path| Origin::Path(path.into()));
                }
                _ => {}
            }
        }
        self.initial.adapter = Some(Rc::new(adapter));
        Ok(())
    }

    /// Lets modules that ask whether a tensor is there see those of the weights.
    pub(super) fn redeclare(&self, parameters: &mut Rc<Parameters>) -> Result<()> {
        let saved = self.whole_checkpoint().map(|checkpoint| Origin::Path(checkpoint.weights_path()));
        let Some(origin) = saved.as_ref().or(self.origin.as_ref()).filter(|_| parameters.depend_on_weights())
        else {
            return Ok(());
        };
        let source = origin.open()?;
        let prefixes = self.optional_prefixes();
        Rc::make_mut(parameters).follow_weights(&|name| Weights::has_name(&source, name, &prefixes))
    }

    fn optional_prefixes(&self) -> Vec<&str> {
        self.prefix.as_deref().into_iter().collect()
    }

    /// The parameters that an adapter gives.
    fn supplied(&self) -> Vec<&str> {
        self.initial.adapter.iter().flat_map(|adapter| adapter.names()).collect()
    }

    /// Checks the model's own weights against `parameters`, unless that has been done.
    pub(super) fn open_base(&mut self, parameters: &Parameters) -> Result<()> {
        let weights = match (self.whole_checkpoint(), &self.origin) {
            _ if matches!(self.initial.base, Base::Weights(_)) => return Ok(()),
            (Some(checkpoint), _) => Weights::exact(&checkpoint.weights_path(), parameters)?,
            (None, Some(origin)) => {
                if let Origin::Path(path) = origin {
                    let absolute = std::path::absolute(path).map_err(Error::io(path))?;
                    self.initial.base_name = Some(absolute.to_string_lossy().into());
                }
                let source = Arc::new(origin.open()?);
                let conventions =
                    Conventions { optional_prefixes: &self.optional_prefixes(), ..Conventions::NONE };
                if self.is_partial {
                    Weights::partial(source, parameters, &conventions, &self.supplied())?
                } else {
                    Weights::fit_except(source, parameters, &conventions, Vec::new(), &self.supplied())?
                }
            }
            (None, None) => return Ok(()),
        };
        self.initial.base = Base::Weights(Rc::new(weights));
        Ok(())
    }

    pub(super) fn report(&self, parameters: &Parameters) -> LoadReport {
        match &self.initial.base {
            Base::Weights(weights) if self.checkpoint.is_none() => {
                weights.report(parameters, &self.supplied())
            }
            _ => LoadReport::default(),
        }
    }
}
