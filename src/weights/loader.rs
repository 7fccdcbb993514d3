//! The one way from files to a model's first values, for a trainer and a predictor alike.

use std::path::PathBuf;
use std::rc::Rc;

use candle_core::DType;

use super::adapter::{AdapterFile, FrozenWeights};
use super::matching::Matched;
use super::starting::{FileState, Weights};
use crate::checkpoint::{Checkpoint, Digest, MODEL, STATE};
use crate::error::shown;
use crate::params::{Declaration, Parameter, Store, rows_and_width};
use crate::random::Key;
use crate::{Error, LoadReport, Lora, Parameters, Result};

/// Where a model's own weights come from.
#[derive(Clone, Debug, Default)]
pub(super) enum Base {
    /// From the seed.
    #[default]
    Random,
    /// From a file of this type that has not been opened. This is enough for a plan.
    Expected(DType),
    Weights(Rc<Matched>),
}

impl Base {
    pub(super) fn matched(&self) -> Option<&Matched> {
        if let Self::Weights(weights) = self { Some(weights) } else { None }
    }
}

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
    /// What [`Self::open_base`] has found.
    pub(super) base: Base,
    /// What [`Self::open_adapter`] has found. Its tensors come before the base's.
    pub adapter: Option<Rc<AdapterFile>>,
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
    pub(crate) fn open_adapter(&mut self, lora: Option<&Lora>) -> Result<()> {
        let adapter = match (&self.checkpoint, lora) {
            (Some(checkpoint), lora) if checkpoint.is_adapter() || lora.is_some() => {
                AdapterFile::of(checkpoint)?
            }
            (None, Some(lora)) if let Some(path) = &lora.weights => {
                AdapterFile::open(path, |notice| self.notices.push(notice))?
            }
            _ => return Ok(()),
        };
        if let Some(frozen) = &adapter.frozen_weights {
            match &mut self.weights {
                Some(Weights { state: FileState::Path(path), .. })
                    if let Some(step) = frozen.step_in(path) =>
                {
                    *path = step
                }
                None if self.checkpoint.is_some() => self.weights = frozen.source.as_ref().map(Weights::from),
                _ => {}
            }
        }
        self.adapter = Some(Rc::new(adapter));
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
        self.adapter.iter().flat_map(|adapter| adapter.names()).collect()
    }

    /// Checks the model's own weights against `parameters`, unless that has been done.
    pub(crate) fn open_base(&mut self, parameters: &Parameters) -> Result<()> {
        let matched = match (self.whole_checkpoint(), &self.weights) {
            _ if self.base.matched().is_some() => return Ok(()),
            (Some(checkpoint), _) => Matched::exact(&checkpoint.weights_path(), parameters)?,
            (None, Some(Weights { state: FileState::Expected(dtype), .. })) => {
                self.base = Base::Expected(*dtype);
                return Ok(());
            }
            (None, Some(weights)) => {
                weights.fit(parameters, self.prefix.as_deref(), self.is_partial, &self.supplied())?
            }
            (None, None) => return Ok(()),
        };
        if self.checkpoint.is_none() {
            self.notices.extend(matched.notices.iter().cloned());
        }
        self.base = Base::Weights(Rc::new(matched));
        Ok(())
    }

    pub(crate) fn report(&self, parameters: &Parameters) -> LoadReport {
        let starting = self.base.matched().filter(|_| self.checkpoint.is_none());
        starting.map(|weights| weights.report(parameters, &self.supplied())).unwrap_or_default()
    }

    /// Fills the weights that are `wanted`. What no file has is drawn with `key`.
    /// Under LoRA, gives what identifies the frozen ones among them.
    pub(crate) fn load(
        &self,
        store: &Store,
        key: Key,
        wanted: impl Fn(&Declaration) -> bool,
    ) -> Result<FrozenWeights> {
        let is_lora = store.parameters.has_adapters();
        let mut digest = Digest::default();
        for (parameter, declared) in
            store.parameters.iter().filter(|entry| entry.1.role.is_weight() && wanted(entry.1))
        {
            let is_adapters = self.adapter.as_ref().map_or(Ok(false), |file| file.load(store, parameter))?;
            if is_adapters || self.load_token_rows(store, parameter)? {
                continue;
            }
            let digest = (is_lora && !declared.is_in_adapter).then_some(&mut digest);
            match (&self.base, digest) {
                (Base::Weights(weights), digest) => weights.load(store, parameter, key, digest)?,
                (Base::Expected(_), _) => {
                    return Err(Error::Model("the starting weights were never opened".into()));
                }
                (Base::Random, None) => store.initialise(parameter, key, |_| ())?,
                (Base::Random, Some(digest)) => {
                    store.initialise(parameter, key, |values| digest.add_values(values))?;
                }
            }
        }
        let name = self.weights.as_ref().and_then(|weights| weights.name.as_deref());
        Ok(FrozenWeights::new(digest, self.base.matched(), name))
    }

    /// If `parameter` is rows that train in the place of a table's, starts it from those and says so.
    fn load_token_rows(&self, store: &Store, parameter: Parameter) -> Result<bool> {
        let owner = store.parameters.iter().find_map(|(table, declared)| {
            declared.token_rows.as_ref().filter(|rows| rows.values == parameter).map(|rows| (table, rows))
        });
        let (Some((table, rows)), Base::Weights(weights)) = (owner, &self.base) else { return Ok(false) };
        let [_, width] = rows_and_width(&store.parameters[table].dims);
        for (slot, &id) in rows.ids.iter().enumerate() {
            store.weight(parameter).set_values(slot * width, &weights.row(table, id as usize, width)?)?;
        }
        Ok(true)
    }

    /// Refuses other frozen weights than the adapter's.
    pub(crate) fn check_frozen(&self, found: &FrozenWeights) -> Result<()> {
        let saved = self.adapter.as_ref().and_then(|file| file.frozen_weights.as_ref());
        let Some(saved) = saved.filter(|saved| (saved.bytes, saved.crc32) != (found.bytes, found.crc32))
        else {
            return Ok(());
        };
        let name = |weights: &FrozenWeights| weights.source.as_ref().map_or("random weights".into(), shown);
        Err(Error::Input(format!(
            "{}: these are not the frozen weights that the adapter was trained on (CRC-32 {:08x} of {} bytes, \
             but {:08x} of {} were read from {}); name the right ones as the model's weights, or, to use it on \
             these all the same, copy its two adapter_* files to a folder of their own and start from that",
            name(found),
            found.crc32,
            found.bytes,
            saved.crc32,
            saved.bytes,
            name(saved)
        )))
    }
}
