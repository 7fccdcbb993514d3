//! Which parameters train, and how the others are held.

use std::collections::BTreeSet;

use super::loader::{Base, Loader};
use crate::ops::quantise::Code;
use crate::params::{Declaration, Form, Parameter, Role, Usage, rows_and_width};
use crate::{Error, Lora, Parameters, Quantize, Result};

/// The user's choices that change a model's parameters.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tuning {
    pub freeze: Vec<String>,
    pub lora: Option<Lora>,
    pub quantize: Quantize,
}

impl Tuning {
    /// Whether any weight could be frozen.
    pub(crate) fn freezes(&self) -> bool {
        !self.freeze.is_empty() || self.lora.is_some()
    }

    /// Changes `parameters` for a run that `trains`, or else only predicts. Afterwards `self.lora` is what is in force.
    pub(crate) fn apply(
        &mut self,
        parameters: &mut Parameters,
        loader: &mut Loader,
        trains: bool,
    ) -> Result<()> {
        if let Some(adapter) = &loader.adapter {
            let asked = self.lora.take().unwrap_or_default();
            let lora = self.lora.insert(adapter.settings(&asked)?);
            let sizes = |lora: &Lora| (lora.rank, lora.alpha);
            let asks_otherwise =
                ![sizes(lora), sizes(&Lora::new())].contains(&sizes(&asked)) || !asked.targets.is_empty();
            if asks_otherwise && loader.checkpoint.is_none() {
                let Lora { rank, alpha, targets, .. } = lora;
                loader.notices.push(format!(
                    "using the adapter's rank {rank}, alpha {alpha} and {} targets, in place of those given",
                    targets.len()
                ));
            }
        }
        if let Some(lora) = &mut self.lora {
            adapt(lora, parameters, loader)?;
        }
        self.freeze.iter().try_for_each(|prefix| parameters.freeze(prefix))?;
        self.hold(parameters, &loader.base, trains)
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
fn adapt(lora: &mut Lora, parameters: &mut Parameters, loader: &Loader) -> Result<()> {
    let weights = loader.base.matched();
    let is_supplied =
        |declared: &Declaration| loader.adapter.as_ref().is_some_and(|file| file.has(&declared.name));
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
    loader.adapter.as_ref().map_or(Ok(()), |file| file.check(parameters))?;
    // A run that resumes trains the rows that it trained before.
    if lora.token_rows.is_empty() && loader.checkpoint.is_none() {
        train_markers(&lora.markers, parameters, &loader.base)?;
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
