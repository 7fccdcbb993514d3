//! What each stage reads and writes outside the budgeted memory.

use std::collections::BTreeMap;

use crate::ops::transfer::Traffic;
use crate::solver::{Action, Way};

/// By [`Item::owner`](crate::params::Item::owner).
pub(crate) type Owners = BTreeMap<usize, Traffic>;

/// Adds `more` to `all`, this many `times`.
pub(super) fn add_traffic(all: &mut Owners, more: impl IntoIterator<Item = (usize, Traffic)>, times: u64) {
    more.into_iter().for_each(|(owner, traffic)| all.entry(owner).or_default().add(traffic, times));
}

/// How a schedule treats one stage.
#[derive(Clone, Copy)]
pub(crate) struct Treatment {
    /// Forward passes that keep nothing.
    pub ahead: u16,
    pub way: Way,
}

impl Treatment {
    pub(crate) const PLAIN: Self = Self { ahead: 0, way: Way::PLAIN };

    /// Of each of `count` stages.
    pub(crate) fn all(actions: &[Action], count: usize) -> Vec<Self> {
        let mut all = vec![Self::PLAIN; count];
        for action in actions {
            match *action {
                Action::Advance { from, to } => all[from..to].iter_mut().for_each(|stage| stage.ahead += 1),
                Action::Record { stage, way } => all[stage].way = way,
                Action::Backward { .. } => {}
            }
        }
        all
    }
}

#[derive(Default)]
pub(crate) struct StageTraffic {
    pub(super) ahead: Vec<(usize, Traffic)>,
    /// Of the forward and the backward together.
    pub(super) recorded: Vec<(Way, Vec<(usize, Traffic)>)>,
}

impl StageTraffic {
    /// Adds the stage's traffic under `treatment` to `all`, this many `times`.
    pub(crate) fn add_to(&self, all: &mut Owners, treatment: Treatment, times: u64) {
        add_traffic(all, self.ahead.iter().copied(), times * u64::from(treatment.ahead));
        let recorded = self.recorded.iter().filter(|(way, _)| *way == treatment.way);
        add_traffic(all, recorded.flat_map(|(_, traffic)| traffic).copied(), times);
    }
}
