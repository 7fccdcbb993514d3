//! Weights that fill only a part of a model, and the account of any that are loaded.

use std::sync::Arc;

use super::{Conventions, Matched};
use crate::params::Role;
use crate::weights::recognise::{by_family, quoted};
use crate::weights::source::WeightsFile;
use crate::{Parameters, Result};

/// How a model's starting weights differed from its parameters. A tensor of another shape is in both lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The parameters that they had no values for, which start afresh.
    pub missing: Vec<String>,
    /// Their tensors that no parameter took.
    pub unused: Vec<String>,
}

impl Matched {
    /// Fills each parameter that `source` has a tensor of its shape for. There must be one.
    /// An adapter has `supplied` some others.
    pub(crate) fn partial(
        source: Arc<WeightsFile>,
        parameters: &Parameters,
        conventions: &Conventions,
        supplied: &[&str],
    ) -> Result<Self> {
        let stored = source.tensors.all();
        let matches = conventions.matches(stored, parameters);
        let mut notices = source.notices.clone();
        let mut places = Vec::new();
        for (_, declared) in parameters.iter() {
            let mut place = matches.get(&declared.name);
            if let Some(found) = place.map(|place| &stored[place]).filter(|_| declared.role != Role::Counter)
            {
                if found.shape == declared.dims {
                    source.tensors.check_is_float(found)?;
                } else {
                    let name = quoted(&found.name);
                    notices.push(format!(
                        "{name} is {:?} in the weights, but {:?} in the model",
                        found.shape, declared.dims
                    ));
                    place = None;
                }
            }
            places.push(place);
        }

        let mut is_used = vec![false; stored.len()];
        places.iter().flatten().for_each(|&place| is_used[place] = true);
        let unused = (0..stored.len()).filter(|&place| !is_used[place]).collect();
        let mut weights = Self { source, places, row_maps: Default::default(), unused, notices };
        let LoadReport { missing, unused } = weights.report(parameters, supplied);
        if !is_used.contains(&true) {
            return Err(weights.nothing_matches(missing.iter().map(String::as_str)));
        }
        for (names, what) in
            [(missing, "the model's parameters start afresh"), (unused, "the weights' tensors are unused")]
        {
            if !names.is_empty() {
                let names: Vec<&str> = names.iter().map(String::as_str).collect();
                weights.notices.push(format!("{} of {what}: {}", names.len(), by_family(&names)));
            }
        }
        Ok(weights)
    }

    /// LoRA's adapters are declared after the weights are fitted, and are not missed.
    pub(crate) fn report(&self, parameters: &Parameters, supplied: &[&str]) -> LoadReport {
        let mut missing = Vec::new();
        for ((_, declared), place) in parameters.iter().zip(&self.places) {
            let is_needed = declared.role.is_weight() && declared.role != Role::Counter;
            if is_needed && place.is_none() && !supplied.contains(&declared.name.as_str()) {
                missing.push(declared.name.clone());
            }
        }
        LoadReport {
            missing,
            unused: self.unused.iter().map(|&place| self.stored()[place].name.clone()).collect(),
        }
    }
}
