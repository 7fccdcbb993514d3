//! Parameters with a learning rate or a weight decay of their own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Optimizer;
use crate::ops::Rule;
use crate::params::{Parameter, Role, matching};
use crate::{Error, Parameters, Result};

/// Some parameters, and what they take in place of the [`Optimizer`]'s settings.
///
/// ```
/// # use ckpt_train::ParameterGroup;
/// let backbone = ParameterGroup::new(["encoder"]).learning_rate(2e-5);
/// let undecayed = ParameterGroup::containing(["norm", "bias"]).weight_decay(0.0);
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct ParameterGroup {
    names: Vec<String>,
    /// Whether `names` are parts of names, and not prefixes or globs.
    by_parts: bool,
    #[serde(flatten)]
    own: Own,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Own {
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParameterGroup {
    /// The parameters that these prefixes or globs pick. Each must pick one.
    pub fn new(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: patterns.into_iter().map(Into::into).collect(), by_parts: false, own: Own::default() }
    }

    /// The parameters whose names contain one of `parts`, in upper or lower case. Each must be in some name, but
    /// a model may have no `bias`.
    pub fn containing(parts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { by_parts: true, ..Self::new(parts) }
    }

    /// Their rate at the top of the optimizer's schedule, which they follow.
    pub fn learning_rate(mut self, learning_rate: f64) -> Self {
        self.own.learning_rate = Some(learning_rate);
        self
    }

    /// Their weight decay.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.own.weight_decay = Some(weight_decay);
        self
    }

    fn pick(&self, wanted: &str, parameters: &Parameters) -> Result<Vec<Parameter>> {
        let (all, names): (Vec<Parameter>, Vec<&str>) =
            parameters.iter().map(|(parameter, declared)| (parameter, &*declared.name)).unzip();
        let places = if self.by_parts {
            let wanted = wanted.to_lowercase();
            (0..names.len()).filter(|&place| names[place].to_lowercase().contains(&wanted)).collect()
        } else {
            matching(&names, wanted, "a parameter group", "parameter")?
        };
        Ok(places.into_iter().map(|place| all[place]).collect())
    }
}

impl Own {
    fn over(self, optimizer: Optimizer) -> Optimizer {
        let optimizer = self.learning_rate.map_or(optimizer, |rate| optimizer.learning_rate(rate));
        self.weight_decay.map_or(optimizer, |decay| optimizer.weight_decay(decay))
    }
}

impl std::fmt::Display for Own {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [rate, decay] = [self.learning_rate, self.weight_decay]
            .map(|own| own.map_or("the optimizer's".into(), |own| own.to_string()));
        write!(f, "rate: {rate}, weight decay: {decay}")
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Groups {
    /// As a checkpoint records them.
    pub given: Vec<ParameterGroup>,
    /// What each trained parameter that is in a group takes from it.
    own: BTreeMap<Parameter, Own>,
}

/// The coefficients of one update, for each parameter.
pub(crate) struct Rules {
    usual: Rule,
    own: BTreeMap<Parameter, Rule>,
}

impl Rules {
    pub(super) fn all(usual: Rule) -> Self {
        Self { usual, own: BTreeMap::new() }
    }

    pub(super) fn of(&self, parameter: Parameter) -> Rule {
        self.own.get(&parameter).copied().unwrap_or(self.usual)
    }

    pub(super) fn change_nothing(&self) -> bool {
        self.usual == Rule::NO_CHANGE && self.own.is_empty()
    }
}

impl Groups {
    /// Where groups overlap, each setting is that of the last one which gives it.
    pub(crate) fn new(
        given: Vec<ParameterGroup>,
        optimizer: Optimizer,
        parameters: &Parameters,
    ) -> Result<Self> {
        let mut all = BTreeMap::<Parameter, Own>::new();
        for group in &given {
            group.own.over(optimizer).check()?;
            for wanted in &group.names {
                let picked = group.pick(wanted, parameters)?;
                for parameter in picked.into_iter().filter(|&one| parameters[one].role == Role::Trained) {
                    let own = all.entry(parameter).or_default();
                    own.learning_rate = group.own.learning_rate.or(own.learning_rate);
                    own.weight_decay = group.own.weight_decay.or(own.weight_decay);
                }
            }
        }
        Ok(Self { given, own: all })
    }

    /// Refuses a part of a name that no parameter has, and a group with nothing to train.
    pub(crate) fn check_picks(&self, parameters: &Parameters) -> Result<()> {
        for group in self.given.iter().filter(|group| !group.names.is_empty()) {
            let mut trains = false;
            for wanted in &group.names {
                let picked = group.pick(wanted, parameters)?;
                // Every bias is called so. A norm may be called `bn1` or `ln_f`, and then be missed.
                if picked.is_empty() && !wanted.eq_ignore_ascii_case("bias") {
                    let vectors = parameters.iter().filter(|(_, declared)| declared.dims.len() == 1);
                    let some: Vec<&str> = vectors.take(6).map(|(_, declared)| &*declared.name).collect();
                    return Err(Error::Input(format!(
                        "no parameter's name contains `{wanted}`, so its own rate or weight decay would apply to \
                         nothing; correct it or leave it out (the first norms and biases are [{}])",
                        some.join(", ")
                    )));
                }
                trains |= picked.into_iter().any(|one| parameters[one].role == Role::Trained);
            }
            if !trains {
                return Err(Error::Input(format!(
                    "no trained parameter is among `{}`, so their own rate or weight decay would apply to nothing; \
                     train them, or leave that setting out",
                    group.names.join("`, `")
                )));
            }
        }
        Ok(())
    }

    /// Refuses groups that treat some parameter otherwise than the `saved` ones do. Giving none is no change.
    pub(crate) fn check_continues(&self, saved: &Self, parameters: &Parameters) -> Result<()> {
        for (parameter, declared) in parameters.iter().filter(|_| !self.given.is_empty()) {
            let [now, then] =
                [self, saved].map(|groups| groups.own.get(&parameter).copied().unwrap_or_default());
            if now != then {
                return Err(Error::Input(format!(
                    "the checkpoint was saved with other parameter groups: `{}` had ({then}), and would have ({now}); \
                     give no groups, and the checkpoint's are used, or start a new run from its weights",
                    declared.name
                )));
            }
        }
        Ok(())
    }

    /// What `rule` makes of each parameter's settings. A `fixed_rate` takes the place of the schedule, and a
    /// group's rate keeps its ratio to the optimizer's.
    pub(crate) fn rules(
        &self,
        optimizer: Optimizer,
        fixed_rate: Option<f64>,
        rule: impl Fn(&Optimizer) -> Rule,
    ) -> Rules {
        let rule = |own: Own| {
            let settings = own.over(optimizer);
            let rate = fixed_rate.map(|fixed| match own.learning_rate {
                None => fixed,
                Some(rate) if optimizer.top_rate() == 0.0 => rate,
                Some(rate) => fixed * rate / optimizer.top_rate(),
            });
            rule(&rate.map_or(settings, |rate| settings.at_fixed_rate(rate)))
        };
        let own = self.own.iter().map(|(&parameter, &own)| (parameter, rule(own))).collect();
        Rules { usual: rule(Own::default()), own }
    }
}
