//! Parameters with a learning rate or a weight decay of their own.

use std::collections::BTreeMap;

use super::Optimizer;
use crate::autograd::{Parameter, Role, matching};
use crate::ops::Rule;
use crate::{Parameters, Result};

/// Some parameters, and what they take in place of the [`Optimizer`]'s settings.
///
/// ```
/// # use ckpt_train::ParameterGroup;
/// let backbone = ParameterGroup::new(["encoder"]).learning_rate(2e-5);
/// let undecayed = ParameterGroup::containing(["norm", "bias"]).weight_decay(0.0);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParameterGroup {
    names: Vec<String>,
    /// Whether `names` are parts of names, and not prefixes or globs.
    by_parts: bool,
    own: Own,
}

#[derive(Clone, Copy, Debug, Default)]
struct Own {
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParameterGroup {
    /// The parameters that these prefixes or globs pick. Each must pick one.
    pub fn new(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: patterns.into_iter().map(Into::into).collect(), by_parts: false, own: Own::default() }
    }

    /// The parameters whose names contain one of `parts`, in upper or lower case.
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

    /// The places of the `names` that `wanted` picks.
    fn pick(&self, wanted: &str, names: &[&str]) -> Result<Vec<usize>> {
        if !self.by_parts {
            return matching(names, wanted, "a parameter group", "parameter");
        }
        let wanted = wanted.to_lowercase();
        Ok((0..names.len()).filter(|&place| names[place].to_lowercase().contains(&wanted)).collect())
    }
}

impl Own {
    fn over(self, optimizer: Optimizer) -> Optimizer {
        let optimizer = self.learning_rate.map_or(optimizer, |rate| optimizer.learning_rate(rate));
        self.weight_decay.map_or(optimizer, |decay| optimizer.weight_decay(decay))
    }
}

/// What each trained parameter that is in a group takes from it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Groups(BTreeMap<Parameter, Own>);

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
    /// Where groups overlap, each setting is that of the last one which gives it. Also gives notices.
    pub(crate) fn new(
        groups: &[ParameterGroup],
        optimizer: Optimizer,
        parameters: &Parameters,
    ) -> Result<(Self, Vec<String>)> {
        let all: Vec<_> = parameters.iter().collect();
        let names: Vec<&str> = all.iter().map(|(_, declared)| &*declared.name).collect();
        let mut resolved = Self::default();
        let mut notices = Vec::new();
        for group in groups {
            group.own.over(optimizer).check()?;
            for wanted in &group.names {
                let mut places = group.pick(wanted, &names)?;
                places.retain(|&place| all[place].1.role == Role::Trained);
                if places.is_empty() {
                    notices.push(format!(
                        "no trained parameter's name has `{wanted}`, so its own rate or weight decay applies to nothing"
                    ));
                }
                for place in places {
                    let own = resolved.0.entry(all[place].0).or_default();
                    own.learning_rate = group.own.learning_rate.or(own.learning_rate);
                    own.weight_decay = group.own.weight_decay.or(own.weight_decay);
                }
            }
        }
        Ok((resolved, notices))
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
        let own = self.0.iter().map(|(&parameter, &own)| (parameter, rule(own))).collect();
        Rules { usual: rule(Own::default()), own }
    }
}
