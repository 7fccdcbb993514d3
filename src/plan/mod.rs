//! Costs and a budget in, a schedule out. No tensor, device or clock.

mod costs;
mod solver;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub(crate) use costs::{Carried, Costs, Recording, Stage};
pub(crate) use solver::{Point, Solver, least_bytes};

/// How much a stage keeps for its backward. Layers read this; what each level costs is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Keep {
    /// Everything, so that nothing is computed twice.
    All,
    /// Cheap results are computed again, and tiles are smaller.
    Less,
    /// The least there can be: costly results are computed again too, and tiles are small.
    Least,
}

impl Keep {
    pub(crate) const LEVELS: [Self; 3] = [Self::All, Self::Less, Self::Least];
}

/// One move of a training step. *Boundary* `i` is all that stages `i..` need from earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    /// From boundary `from`, the newest held, runs ahead and holds boundary `to` until that stage's backward.
    Advance {
        from: usize,
        to: usize,
    },
    /// Runs a stage, and holds its outputs and what its backward needs.
    Record {
        stage: usize,
        keep: Keep,
    },
    Backward {
        stage: usize,
    },
}
