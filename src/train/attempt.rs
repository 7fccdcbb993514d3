//! Gradients that have changed no weight yet: of one try at a batch, or of the batches that wait for an update.

use super::Metrics;
use crate::ops::total;
use crate::params::{Gradients, Staged, Store};
use crate::tape::{Session, divisor};
use crate::trace::Tracer;
use crate::{NamedMetrics, Processes, Result};

/// A forward and backward that has changed nothing yet, so that the guard may repeat it under another plan.
#[derive(Default)]
pub(super) struct Attempt {
    pub totals: Vec<f64>,
    /// What the loss among the totals is divided by.
    pub count: f64,
    pub named: NamedMetrics,
    pub gradients: Gradients,
    pub staged: Vec<(usize, Staged)>,
    pub tracer: Option<Tracer>,
}

impl Attempt {
    /// What `session` has gathered, in all the processes.
    pub(super) fn of(session: &Session, gradients: Gradients) -> Result<Self> {
        session.backend.uploads().send_ahead();
        let (totals, count) = session.read_totals()?;
        let mut own = Self {
            totals,
            count,
            named: session.named.take(),
            gradients,
            staged: session.staged.take(),
            tracer: None,
        };
        if let Some(processes) = session.backend.processes() {
            own.pool(processes, session.is_idle())?;
        }
        Ok(own)
    }

    /// Adds the other processes' figures to these.
    pub(super) fn pool(&mut self, processes: &Processes, is_idle: bool) -> Result<()> {
        // All have the same gradients. But their norm rounds by the number of threads, and all must clip alike.
        let squares = if processes.is_first() { self.totals[total::SQUARES] } else { 0.0 };
        if is_idle {
            self.totals.fill(0.0);
            self.named = NamedMetrics::default();
        }
        self.totals[total::SQUARES] = squares;
        let own = std::mem::take(&mut self.named);
        self.totals.push(own.sums().count() as f64);
        processes.sum(&mut self.totals)?;
        if self.totals.pop() == Some(0.0) {
            return Ok(());
        }
        // As bits, since JSON has no NaN.
        let own: Vec<_> =
            own.sums().map(|(name, sum, count)| (name.to_owned(), sum.to_bits(), count)).collect();
        for rank in 0..processes.count() {
            for (name, sum, count) in processes.value_of(rank, own.clone())? {
                self.named.add(&name, f64::from_bits(sum), count);
            }
        }
        Ok(())
    }

    /// Makes its changes to buffers.
    pub(super) fn commit(&mut self, store: &Store) -> Result<()> {
        // Blocks are recorded in the schedule's order, but a shared statistic changes in the chain's.
        self.staged.sort_by_key(|(block, _)| *block);
        store.commit(self.staged.iter().map(|(_, change)| change))
    }

    pub(super) fn norm(&self) -> f64 {
        self.totals[total::SQUARES].sqrt()
    }

    pub(super) fn is_finite(&self) -> bool {
        self.norm().is_finite() && self.totals[total::LOSS].is_finite()
    }
}

/// The batches whose gradients wait in the store for an update.
#[derive(Clone, Debug, Default)]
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
