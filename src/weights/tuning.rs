//! Which parameters train, how the others are held, and where the first values of them all come from.

use std::collections::BTreeSet;
use std::rc::Rc;

use candle_core::DType;

use super::adapter::{AdapterFile, FrozenWeights};
use super::matching::Matched;
use crate::checkpoint::Digest;
use crate::error::shown;
use crate::ops::quantise::Code;
use crate::params::{Declaration, Form, Parameter, Role, Store, Usage, rows_and_width};
use crate::random::Key;
use crate::{Error, Lora, Parameters, Quantize, Result};

/// The user's choices that change a model's parameters.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tuning {
    pub freeze: Vec<String>,
    pub lora: Option<Lora>,
    pub quantize: Quantize,
}

/// Where a model's own weights come from.
#[derive(Clone, Debug, Default)]
pub(crate) enum Base {
    /// From the seed.
    #[default]
    Random,
    /// From a file of this type that has not been opened. This is enough for a plan.
    Expected(DType),
    Weights(Rc<Matched>),
}

/// A model's first values.
#[derive(Clone, Debug, Default)]
pub(crate) struct Initial {
    pub base: Base,
    /// What the user called the base.
    pub base_name: Option<String>,
    /// Its tensors come before the base's.
    pub adapter: Option<Rc<AdapterFile>>,
    /// Whether the adapter is being resumed or used, and is not only a starting point.
    pub is_strict: bool,
}

impl Tuning {
    /// Whether any weight could be frozen.
    pub(crate) fn freezes(&self) -> bool {
        !self.freeze.is_empty() || self.lora.is_some()
    }

    /// Changes `parameters` for a run that `trains`, or else only predicts. Gives notices.
    /// Afterwards `self.lora` is what is in force.
    pub(crate) fn apply(
        &mut self,
        parameters: &mut Parameters,
        initial: &Initial,
        trains: bool,
    ) -> Result<Vec<String>> {
        let mut notices = Vec::new();
        if let Some(adapter) = &initial.adapter {
            let asked = self.lora.take().unwrap_or_default();
            let lora = self.lora.insert(adapter.settings(&asked)?);
            let sizes = |lora: &Lora| (lora.rank, lora.alpha);
            let asks_otherwise =
                ![sizes(lora), sizes(&Lora::new())].contains(&sizes(&asked)) || !asked.targets.is_empty();
            if asks_otherwise && !initial.is_strict {
                let Lora { rank, alpha, targets, .. } = lora;
                notices.push(format!(
                    "using the adapter's rank {rank}, alpha {alpha} and {} targets, in place of those given",
                    targets.len()
                ));
            }
        }
        if let Some(lora) = &mut self.lora {
            adapt(lora, parameters, initial)?;
        }
        self.freeze.iter().try_for_each(|prefix| parameters.freeze(prefix))?;
        self.hold(parameters, &initial.base, trains)?;
        Ok(notices)
    }

    /// Chooses the form of each weight that does not change.
    fn hold(&self, parameters: &mut Parameters, base: &Base, trains: bool) -> Result<()> {
        let code = match self.quantize {
            Quantize::None => None,
            Quantize::Int8 => Some(Code::Int8),
            Quantize::Nf4 => Some(Code::Nf4),
        };
        // A prediction quantises what training did, or everything if that froze nothing.
        let quantises_all = !trains && !self.freezes();
        let all: Vec<Parameter> = parameters.iter().map(|entry| entry.0).collect();
        let output = parameters.output();
        let mut has_quantised = false;
        for parameter in all {
            let declared = &mut parameters[parameter];
            let is_frozen = declared.role == Role::Frozen;
            if !declared.is_movable() || declared.is_in_adapter || (trains && !is_frozen) {
                continue;
            }
            let is_product = declared.usages.iter().all(|&usage| usage == Usage::Product);
            if let Some(code) =
                code.filter(|_| is_product && Some(parameter) != output && (is_frozen || quantises_all))
            {
                declared.form = Form::Quantised(code);
                has_quantised = true;
                continue;
            }
            declared.file_form = match base {
                Base::Random => None,
                Base::Expected(dtype) => Some(Form::Float(*dtype)),
                Base::Weights(weights) => weights.plain_type(parameter, declared).map(Form::Float),
            };
            // Candle's graph holds a module's weights in f32, so a narrower copy beside them would only add to that.
            if !declared.usages.contains(&Usage::Module) {
                declared.form = declared.file_form.unwrap_or(Form::F32);
            }
        }
        if code.is_some() && !has_quantised {
            return Err(Error::Input(format!(
                "quantising to {} applies to the frozen matrices of linear and recurrent layers, and this model has \
                 none of 4,096 elements or more; turn LoRA on, freeze some layers, or do not quantise",
                self.quantize
            )));
        }
        Ok(())
    }
}

/// Declares the adapters. A layer that the base lacks trains whole, and whatever the base cannot give is saved.
fn adapt(lora: &mut Lora, parameters: &mut Parameters, initial: &Initial) -> Result<()> {
    let weights = if let Base::Weights(weights) = &initial.base { Some(weights) } else { None };
    let is_supplied =
        |declared: &Declaration| initial.adapter.as_ref().is_some_and(|file| file.has(&declared.name));
    let is_new = |&(parameter, declared): &(Parameter, &Declaration)| {
        declared.role == Role::Trained
            && !is_supplied(declared)
            && weights.is_some_and(|all| !all.has(parameter))
    };
    let new: Vec<Parameter> = parameters.iter().filter(is_new).map(|entry| entry.0).collect();
    lora.apply(parameters, &new)?;
    for declared in parameters.iter_mut() {
        declared.is_in_adapter |=
            is_supplied(declared) || weights.is_some_and(|all| all.moves_rows(&declared.name));
    }
    initial.adapter.as_ref().map_or(Ok(()), |file| file.check(parameters))?;
    // A run that resumes trains the rows that it trained before.
    if lora.token_rows.is_empty() && !initial.is_strict {
        train_markers(&lora.markers, parameters, &initial.base)?;
    }
    Ok(())
}

/// Trains the rows of those `markers` that `base` has never learnt, in the embedding and the output layer.
fn train_markers(markers: &[u32], parameters: &mut Parameters, base: &Base) -> Result<()> {
    let mut tables: Vec<Parameter> = parameters.token_tables().collect();
    tables.retain(|&table| !parameters[table].is_in_adapter && !markers.is_empty());
    let mut ids = BTreeSet::new();
    for &table in &tables {
        match base {
            Base::Random => {}
            // A plan for weights that have not arrived allows for the most.
            Base::Expected(_) => ids.extend(markers),
            Base::Weights(weights) => {
                ids.extend(weights.untrained(table, rows_and_width(&parameters[table].dims), markers)?);
            }
        }
    }
    for table in tables.into_iter().filter(|_| !ids.is_empty()) {
        let layer = parameters.layer_name(table).to_owned();
        parameters.train_rows(&layer, ids.iter().copied().collect())?;
    }
    Ok(())
}

impl Initial {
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
            if self.adapter.as_ref().map_or(Ok(false), |file| file.load(store, parameter))? {
                continue;
            }
            if self.load_token_rows(store, parameter)? {
                continue;
            }
            let digest = (is_lora && !declared.is_in_adapter).then_some(&mut digest);
            match (&self.base, digest) {
                (Base::Weights(weights), digest) => weights.load_one(store, parameter, key, digest)?,
                (Base::Expected(_), _) => {
                    return Err(Error::Model("the starting weights were never opened".into()));
                }
                (Base::Random, None) => store.initialise(parameter, key)?,
                (Base::Random, Some(digest)) => {
                    store.initialise_showing(parameter, key, &mut |values| digest.add_values(values))?;
                }
            }
        }
        let weights = if let Base::Weights(weights) = &self.base { Some(&**weights) } else { None };
        Ok(FrozenWeights::new(digest, weights, self.base_name.as_deref()))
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
