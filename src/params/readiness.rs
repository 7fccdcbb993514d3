//! When each gradient is whole, so that it can be summed over the processes while backward goes on.

use std::collections::{BTreeMap, BTreeSet};

use super::parameters::Parameter;

/// It learns from the first backward, which is the warm-up's, on the same shapes in every process.
#[derive(Default)]
pub(crate) struct Finishing {
    /// Whether a backward among several processes is running.
    is_watching: bool,
    has_learnt: bool,
    /// By the running block, while it learns.
    reached: BTreeSet<Parameter>,
    /// The last block whose backward adds to each gradient.
    last_blocks: BTreeMap<Parameter, usize>,
    /// Being summed, in this backward.
    sent: BTreeSet<Parameter>,
}

impl Finishing {
    pub(crate) fn begin(&mut self) {
        self.is_watching = true;
        self.reached.clear();
    }

    /// To be called once nothing is being summed.
    pub(crate) fn end(&mut self, succeeded: bool) {
        self.has_learnt |= self.is_watching && succeeded;
        self.is_watching = false;
        self.sent.clear();
    }

    /// Notes that backward is about to add to a gradient. False if it is too late for that.
    pub(super) fn reach(&mut self, parameter: Parameter) -> bool {
        if self.is_watching && !self.has_learnt {
            self.reached.insert(parameter);
        }
        !self.is_sent(parameter)
    }

    /// The gradients that are whole now that the backward of `block` has ended.
    pub(crate) fn after(&mut self, block: usize) -> Vec<Parameter> {
        if !self.has_learnt {
            self.last_blocks
                .extend(std::mem::take(&mut self.reached).into_iter().map(|reached| (reached, block)));
            return Vec::new();
        }
        self.last_blocks.iter().filter(|entry| *entry.1 == block).map(|entry| *entry.0).collect()
    }

    pub(crate) fn send(&mut self, parameter: Parameter) {
        if self.is_watching {
            self.sent.insert(parameter);
        }
    }

    pub(crate) fn is_sent(&self, parameter: Parameter) -> bool {
        self.sent.contains(&parameter)
    }
}
