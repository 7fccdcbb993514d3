//! The whole trade-off between memory and time.

use serde::Serialize;

use super::candidates::Offer;
use super::planner::Planner;
use crate::engine::Precision;
use crate::{Bytes, Error, Result};

/// The plan that a budget gets, from `budget_bytes` up to the next trade-off's.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Tradeoff {
    pub budget_bytes: Bytes,
    pub predicted_time_ratio: f64,
    pub half_blocks: usize,
    pub recomputed_blocks: usize,
    pub micro_batches: usize,
}

impl Planner {
    /// From the minimum budget to the fastest plan, each in whole MiB and faster than the last.
    pub(super) fn sweep(&self) -> Result<Vec<Tradeoff>> {
        let candidates = self.candidates()?;
        let mut offers = Vec::new();
        candidates.iter().for_each(|one| one.add_offers(&mut offers, Bytes::new(u64::MAX), false));
        offers.sort_by(|a, b| a.need.whole_mib().cmp(&b.need.whole_mib()).then(a.ratio.total_cmp(&b.ratio)));
        let mut best = f64::INFINITY;
        offers.retain(|offer| {
            let is_faster = offer.ratio < best;
            best = best.min(offer.ratio);
            is_faster
        });

        let mut sweep = Vec::new();
        for alike in offers.chunk_by(Offer::shares_solver) {
            let solver = alike[0].solver();
            for offer in alike {
                let schedule = offer
                    .schedule(&solver)
                    .ok_or_else(|| Error::Model("the model has no schedule".into()))?;
                let repeated =
                    schedule.stages.iter().zip(schedule.forward_passes()).filter(|stage| stage.1 > 1);
                sweep.push(Tradeoff {
                    budget_bytes: offer.need.whole_mib(),
                    predicted_time_ratio: offer.ratio,
                    half_blocks: schedule.precisions.iter().filter(|&&block| block != Precision::F32).count(),
                    recomputed_blocks: repeated.map(|stage| stage.0.len()).sum(),
                    micro_batches: offer.candidates.parts,
                });
            }
        }
        Ok(sweep)
    }
}
