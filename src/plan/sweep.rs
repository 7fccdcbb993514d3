//! The whole trade-off between memory and time.

use serde::Serialize;

use super::candidates::{Candidates, Offer};
use super::planner::{Planner, no_schedule};
use crate::engine::{Precision, Treatment};
use crate::{Bytes, Result};

/// With offloading every MiB is a little faster, so only this many budgets are tried, evenly spread in ratio.
const OFFLOADING_BUDGETS: u32 = 32;

/// The plan that a budget gets, from `budget_bytes` up to the next trade-off's.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Tradeoff {
    /// In whole MiB.
    pub budget_bytes: Bytes,
    /// See [`Plan::predicted_time_ratio`](super::Plan::predicted_time_ratio).
    pub predicted_time_ratio: f64,
    /// How many are in 16 bits.
    pub half_blocks: usize,
    /// How many run their forward more than once.
    pub recomputed_blocks: usize,
    /// How many pieces the batch is cut into.
    pub micro_batches: usize,
    /// Whether anything lives outside the budgeted memory.
    pub offloads: bool,
}

/// The resident offers, and the fastest that offloads at each of some budgets below the largest of them.
fn offers<'a>(candidates: &'a [Candidates<'a>]) -> Vec<Offer<'a>> {
    let (resident, away): (Vec<_>, Vec<_>) = candidates.iter().partition(|one| one.offloading.is_none());
    let mut offers = Vec::new();
    resident.iter().for_each(|one| one.add_offers(&mut offers, Bytes::new(u64::MAX), false));
    let least = away.iter().map(|one| one.least().whole_mib().get() as f64).reduce(f64::min);
    let most = offers.iter().map(|offer| offer.need.get() as f64).reduce(f64::max);
    let Some((least, most)) = least.zip(most) else { return offers };
    for step in 0..OFFLOADING_BUDGETS {
        let budget = least * (most / least).powf(f64::from(step) / f64::from(OFFLOADING_BUDGETS));
        let budget = Bytes::new(budget as u64).whole_mib();
        let mut fitting = Vec::new();
        away.iter().for_each(|one| one.add_offers(&mut fitting, budget, true));
        let fastest = fitting.into_iter().min_by(|a, b| a.ratio.total_cmp(&b.ratio));
        offers.extend(fastest.map(|offer| Offer { need: budget, ..offer }));
    }
    offers
}

impl Planner {
    /// From the minimum budget to the fastest plan, each in whole MiB and faster than the last.
    pub(crate) fn sweep(&self) -> Result<Vec<Tradeoff>> {
        let candidates = self.candidates()?;
        let mut offers = offers(&candidates);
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
                let schedule = offer.schedule(&solver).ok_or_else(no_schedule)?;
                let treatments = Treatment::all(&schedule.actions, schedule.stages.len());
                let repeated = schedule.stages.iter().zip(treatments).filter(|stage| stage.1.ahead > 0);
                sweep.push(Tradeoff {
                    budget_bytes: offer.need.whole_mib(),
                    predicted_time_ratio: offer.ratio,
                    half_blocks: schedule.precisions.iter().filter(|&&block| block != Precision::F32).count(),
                    recomputed_blocks: repeated.map(|stage| stage.0.len()).sum(),
                    micro_batches: offer.candidates.parts,
                    offloads: offer.candidates.offloading.is_some(),
                });
            }
        }
        Ok(sweep)
    }
}
