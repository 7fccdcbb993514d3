//! A model's parameters, as its user sees them.

use super::parameters::{Parameters, Role};

/// A weight or a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParameterInfo {
    /// Its full name, which is also its name in a file of weights.
    pub name: String,
    /// Its shape.
    pub dims: Vec<usize>,
    /// False if it is frozen, or is a buffer such as a running mean.
    pub trained: bool,
}

impl Parameters {
    /// How many numbers the weights have, buffers aside, and how many of those train.
    pub(crate) fn counts(&self) -> [u64; 2] {
        [&[Role::Trained, Role::Frozen][..], &[Role::Trained]].map(|roles| {
            let counted = self.iter().filter(|(_, declared)| roles.contains(&declared.role));
            counted.map(|(_, declared)| declared.dims.iter().product::<usize>() as u64).sum()
        })
    }

    pub(crate) fn list(&self) -> Vec<ParameterInfo> {
        let weights = self.iter().map(|(_, declared)| declared).filter(|declared| declared.role.is_weight());
        weights
            .map(|declared| ParameterInfo {
                name: declared.name.clone(),
                dims: if declared.role == Role::Counter { Vec::new() } else { declared.dims.clone() },
                trained: declared.role == Role::Trained,
            })
            .collect()
    }
}
