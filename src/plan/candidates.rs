//! Every way to run a step at one micro-batch size, with or without offloading.
//!
//! With offloading, costs are measured and schedules solved with everything away. What a budget has left beside
//! a schedule is then filled with the state whose transfers take longest.

use std::cell::OnceCell;
use std::rc::Rc;

use super::fixed_costs::FixedCosts;
use super::offloading::{Offloading, Resident};
use crate::engine::{Owners, Precision, Schedule, Sizer, StageTraffic, Treatment};
use crate::solver::{Costs, Point, Solver, Way, least_bytes};
use crate::{Bytes, Result};

/// The most that `checkpoint` and `both` spend, as a multiple of the baseline's time, on memory no budget asked for.
pub(super) const FRUGAL_TIME: f64 = 1.5;

/// One choice of 16-bit regions, and its trade-off between memory and time.
pub(super) struct Candidate {
    pub precisions: Vec<Precision>,
    pub costs: Costs,
    traffic: Vec<StageTraffic>,
    least_bytes: u64,
    /// Of the schedule that keeps everything.
    plain_bytes: u64,
    /// Solved only if it could be chosen. With offloading, each has what its schedule does to the stages.
    points: OnceCell<Vec<(Point, Vec<Treatment>)>>,
    /// The peak of an evaluation, which no schedule changes.
    pub evaluation: u64,
}

pub(super) struct Candidates<'a> {
    pub sizer: Sizer<'a>,
    pub fixed: FixedCosts<'a>,
    pub offloading: Option<Rc<Offloading>>,
    pub all: Vec<Candidate>,
    /// How many micro-batches make the largest batch.
    pub parts: usize,
}

/// A schedule that could be chosen.
pub(super) struct Offer<'a> {
    pub candidates: &'a Candidates<'a>,
    /// The budget that it takes, and its time over the baseline's.
    pub need: Bytes,
    pub ratio: f64,
    pub candidate: &'a Candidate,
    pub point: Point,
}

impl Offer<'_> {
    /// Made afresh, since a table for each candidate would take too much memory.
    pub(crate) fn solver(&self) -> Solver<'_> {
        self.candidates.solver(self.candidate)
    }

    pub(super) fn shares_solver(&self, other: &Self) -> bool {
        std::ptr::eq(self.candidate, other.candidate)
    }

    pub(crate) fn schedule(&self, solver: &Solver) -> Option<Schedule> {
        Some(Schedule {
            actions: solver.schedule(self.point.bytes)?,
            ..self.candidates.sizer.empty_schedule(&self.candidate.precisions)
        })
    }
}

impl<'a> Candidates<'a> {
    /// With `offloading`, the `sizer` has everything away.
    pub(crate) fn new(
        sizer: Sizer<'a>,
        fixed: FixedCosts<'a>,
        offloading: Option<Rc<Offloading>>,
        regions: &[Vec<Precision>],
        parts: usize,
    ) -> Result<Self> {
        let recomputes = fixed.surroundings.settings.recomputes();
        let mut ways = if recomputes { Way::RESIDENT.to_vec() } else { vec![Way::PLAIN] };
        if offloading.as_ref().is_some_and(|offloading| offloading.takes_activations()) {
            ways.extend(Way::OFFLOADED);
        }
        let candidate = |precisions: &Vec<Precision>| {
            let (costs, traffic) = sizer.costs(precisions, &ways)?;
            Ok(Candidate {
                precisions: precisions.clone(),
                least_bytes: least_bytes(&costs, recomputes),
                plain_bytes: least_bytes(&costs, false),
                costs,
                traffic,
                points: OnceCell::new(),
                evaluation: sizer.evaluation_peak(&sizer.empty_schedule(precisions))?,
            })
        };
        let all = regions.iter().map(candidate).collect::<Result<_>>()?;
        Ok(Self { sizer, fixed, offloading, all, parts })
    }

    /// Whether all the state stays in the budgeted memory, whole.
    pub(super) fn is_plain(&self) -> bool {
        self.offloading.is_none() && !self.fixed.is_divided
    }

    fn solver<'b>(&self, candidate: &'b Candidate) -> Solver<'b> {
        Solver::new(&candidate.costs, self.fixed.surroundings.settings.recomputes())
    }

    /// A micro-batch is cut from a whole batch that stays on the host.
    pub(super) fn batch_bytes(&self) -> u64 {
        let beside = self.parts > 1 && self.fixed.surroundings.gauge.is_host();
        self.sizer.batch_bytes() + if beside { self.fixed.whole_batch } else { 0 }
    }

    /// Of a step whose schedule takes `nanoseconds` for each micro-batch, less what the `resident` state spares it.
    pub(super) fn ratio(&self, nanoseconds: u64, resident: &Resident) -> f64 {
        let FixedCosts { update_nanoseconds: update, baseline_nanoseconds: baseline, .. } = self.fixed;
        let step = self.parts as u128 * u128::from(nanoseconds) + u128::from(update);
        step.saturating_sub(resident.nanoseconds.into()) as f64 / baseline.max(1) as f64
    }

    /// The budget that a schedule of `candidate`'s takes, if it takes `bytes` by the solver's count.
    fn need(&self, candidate: &Candidate, bytes: u64) -> Bytes {
        let fixed = &self.fixed;
        let state = fixed.weights + fixed.moments;
        let update = fixed.totals + candidate.costs.gradients[0] + fixed.update_workspace;
        // With room for the plain schedule, nothing runs ahead.
        let remembered = if bytes < candidate.plain_bytes { candidate.costs.remembered } else { 0 };
        let step = (fixed.totals + remembered + bytes).max(update).max(candidate.evaluation);
        let own = Bytes::new(self.batch_bytes() + self.sizer.lasting_gradient_bytes() + step);
        fixed.surroundings.overhead + Bytes::new(state) + own.max(fixed.surroundings.others_step)
    }

    /// What stays on the device in `budget`, beside a schedule of `bytes` that gives the stages these `treatments`.
    pub(crate) fn resident(
        &self,
        candidate: &Candidate,
        treatments: &[Treatment],
        bytes: u64,
        budget: Bytes,
    ) -> Resident {
        let Some(offloading) = &self.offloading else { return Resident::default() };
        let mut traffic: Owners = self.fixed.update_traffic.clone();
        for (stage, &treatment) in candidate.traffic.iter().zip(treatments) {
            stage.add_to(&mut traffic, treatment, self.parts as u64);
        }
        offloading.resident(&traffic, (budget - self.need(candidate, bytes)).get())
    }

    fn points<'b>(&self, candidate: &'b Candidate) -> &'b [(Point, Vec<Treatment>)] {
        candidate.points.get_or_init(|| {
            let solver = self.solver(candidate);
            let treatments = |point: &Point| {
                let actions = self.offloading.as_ref().and_then(|_| solver.schedule(point.bytes));
                actions.map(|actions| Treatment::all(&actions, candidate.traffic.len())).unwrap_or_default()
            };
            solver.points().iter().map(|point| (*point, treatments(point))).collect()
        })
    }

    /// Adds the offers that fit in `budget`, those with more f32 first. With `only_faster`, a candidate
    /// is passed over if it cannot beat one of `offers`.
    pub(super) fn add_offers<'b>(&'b self, offers: &mut Vec<Offer<'b>>, budget: Bytes, only_faster: bool) {
        let other_moments = self.fixed.other_peak().total;
        let least = self.least();
        for candidate in &self.all {
            let plain = vec![Treatment::PLAIN; candidate.traffic.len()];
            let everything = self.resident(candidate, &plain, 0, Bytes::new(u64::MAX));
            let best_ratio = self.ratio(candidate.costs.least_nanoseconds(), &everything);
            let is_beaten = only_faster && offers.iter().any(|offer| offer.ratio <= best_ratio);
            if is_beaten || self.need(candidate, candidate.least_bytes) > budget {
                continue;
            }
            for &(point, ref treatments) in self.points(candidate) {
                let need = self.need(candidate, point.bytes);
                // Micro-batches are the last resort: they compete only with recomputation that costs much time.
                let is_slow = self.ratio(point.nanoseconds, &Resident::default()) > FRUGAL_TIME;
                if need.max(other_moments) <= budget
                    && (self.parts == 1 || is_slow || need.max(other_moments) == least)
                {
                    let resident = self.resident(candidate, treatments, point.bytes, budget);
                    let need = (need + Bytes::new(resident.bytes)).max(other_moments);
                    let ratio = self.ratio(point.nanoseconds, &resident);
                    offers.push(Offer { candidates: self, need, ratio, candidate, point });
                }
            }
        }
    }

    /// The least budget that any of them takes.
    pub(crate) fn least(&self) -> Bytes {
        let needs = self.all.iter().map(|candidate| self.need(candidate, candidate.least_bytes));
        needs.min().unwrap_or_default().max(self.fixed.other_peak().total)
    }
}
