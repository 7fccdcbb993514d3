//! The batches whose gradients wait in the store for an update.

use super::Metrics;
use crate::NamedMetrics;
use crate::tape::divisor;

#[derive(Clone, Debug)]
pub(super) struct Pending {
    pub batches: u64,
    pub metrics: Metrics,
    pub named: NamedMetrics,
    /// What each batch's summed loss is divided by: the first one's count, as the total is not known yet.
    pub divisor: f64,
    pub loss_scale: f32,
    /// Of the guard, at the first batch. A new plan may have moved the gradients' homes.
    pub replans: u32,
}

impl Pending {
    /// How many times too large the gradients are, for the mean over all the batches.
    pub(super) fn excess(&self) -> f32 {
        self.loss_scale * (divisor(self.metrics.count) / self.divisor) as f32
    }
}
