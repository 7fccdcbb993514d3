//! Every way to run a step at one micro-batch size, and the description of the one that is chosen.

use std::cell::{Cell, OnceCell};

use candle_core::DType;

use super::description::{BlockPlan, Peak, Plan};
use super::refusal::{HostUse, OPENING, OtherPeak, Part};
use super::settings::Settings;
use crate::autograd::{Constraint, Gradients, Probing};
use crate::engine::{Precision, Schedule, Sizer};
use crate::error::require;
use crate::memory::Gauge;
use crate::ops::{Account, Rule, total};
use crate::optim::Moments;
use crate::plan::{Action, Costs, Keep, Point, Solver, least_bytes};
use crate::{Bytes, Result};

/// The most that `checkpoint` and `both` spend, as a multiple of the baseline's time, on memory no budget asked for.
pub(super) const FRUGAL_TIME: f64 = 1.5;

const UNREPEATABLE: &str = "never recomputed: its output differs when it runs again, as with candle_nn::Dropout; \
                            its twin, ckpt_train::nn::Dropout, and Context::dropout can be replayed";

/// What a step shares its budget with.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    pub settings: &'a Settings,
    pub gauge: &'a dyn Gauge,
    /// All that the budget counts besides arrays.
    pub overhead: Bytes,
    /// What another trainer's step takes, between two of this one's.
    pub others_step: Bytes,
    /// See [`Probing::most_held`]. It rises while modules are measured.
    pub probes_held: &'a Cell<Bytes>,
}

/// How a budget stands to what the leanest schedule needs.
#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub budget: Bytes,
    pub fits: bool,
    /// As it is stated, and to the byte.
    pub minimum: Bytes,
    pub least: Bytes,
}

/// What is the same in every schedule.
#[derive(Clone, Copy)]
pub(super) struct Common<'a> {
    surroundings: Surroundings<'a>,
    weights: u64,
    moments: u64,
    whole_batch: u64,
    /// The step's own small array, and what the update needs beside the gradients.
    totals: u64,
    update_workspace: u64,
    update_nanoseconds: u64,
    /// Of an f32 forward and backward.
    baseline_nanoseconds: u64,
}

impl<'a> Common<'a> {
    /// To be called while the sizer's store holds the gradients from measuring `baseline`.
    pub(super) fn new(surroundings: Surroundings<'a>, sizer: &Sizer, baseline: &Costs) -> Result<Self> {
        let Sizer { backend, store, .. } = sizer;
        let moments = Moments::new(&surroundings.settings.optimizer, backend, store)?;
        let totals = &backend.empty(&[total::COUNT], DType::F64)?;
        let before = backend.live();
        let ((), peak, update_nanoseconds) = backend.watch(|| {
            let gradients = Gradients::take(store, backend)?;
            require!(
                !gradients.is_empty(),
                "there is nothing to train: every parameter is frozen, or no loss depends on one"
            );
            gradients.sum_squares(store, backend, 1.0, totals)?;
            moments.update(Rule::NO_CHANGE, backend, store, &gradients)
        })?;
        Ok(Self {
            surroundings,
            weights: backend.balance(Account::WEIGHTS).get(),
            moments: backend.balance(Account::OPTIMIZER_STATE).get(),
            whole_batch: sizer.batch_bytes(),
            totals: totals.allocation().1,
            update_workspace: peak - before,
            update_nanoseconds,
            baseline_nanoseconds: baseline.least_nanoseconds(),
        })
    }

    /// A GPU's budget counts none of it.
    fn host(&self) -> HostUse {
        if self.surroundings.gauge.is_host() {
            self.surroundings.settings.host.clone()
        } else {
            HostUse::default()
        }
    }

    /// The highest moment that is no part of this trainer's step.
    fn other_peak(&self) -> OtherPeak {
        let Surroundings { gauge, overhead, others_step, probes_held, .. } = self.surroundings;
        let state = Part::new("weights and optimizer state", Bytes::new(self.weights + self.moments));
        let mut moments = Vec::new();
        if gauge.is_host() {
            let host = self.host();
            moments.push(OtherPeak {
                moment: OPENING,
                total: gauge.overhead() + host.opening_bytes,
                parts: host.opening,
            });
        }
        if gauge.is_host() && probes_held.get() > Bytes::default() {
            let remedy = Some("the largest Foreign module in several blocks, or with smaller inputs");
            let probe = Part {
                remedy,
                ..Part::new("the module at a small batch", probes_held.get() + Probing::MARGIN)
            };
            moments.push(OtherPeak {
                moment: "measuring a module",
                total: overhead + probe.bytes,
                parts: vec![probe],
            });
        }
        if others_step > Bytes::default() {
            let parts = vec![state, Part::new("the other trainer's step", others_step)];
            moments.push(OtherPeak {
                moment: "another trainer's step",
                total: overhead + state.bytes + others_step,
                parts,
            });
        }
        moments.into_iter().max_by_key(|moment| moment.total).unwrap_or_default()
    }
}

/// One choice of 16-bit regions, and its trade-off between memory and time.
struct Candidate {
    precisions: Vec<Precision>,
    costs: Costs,
    least_bytes: u64,
    /// Solved only if it could be chosen.
    points: OnceCell<Vec<Point>>,
    /// The peak of an evaluation, which no schedule changes.
    evaluation: u64,
}

pub(super) struct Candidates<'a> {
    sizer: Sizer<'a>,
    common: Common<'a>,
    all: Vec<Candidate>,
    /// How many micro-batches make the largest batch.
    pub parts: usize,
}

/// A schedule that could be chosen.
pub(super) struct Offer<'a> {
    pub candidates: &'a Candidates<'a>,
    /// The budget that it takes, and its time over the baseline's.
    pub need: Bytes,
    pub ratio: f64,
    candidate: &'a Candidate,
    point: Point,
}

impl Offer<'_> {
    /// Made afresh, since a table for each candidate would take too much memory.
    pub(super) fn solver(&self) -> Solver<'_> {
        Solver::new(&self.candidate.costs, self.candidates.common.surroundings.settings.recomputes())
    }

    #[cfg(feature = "cli")]
    pub(super) fn shares_solver(&self, other: &Self) -> bool {
        std::ptr::eq(self.candidate, other.candidate)
    }

    pub(super) fn schedule(&self, solver: &Solver) -> Option<Schedule> {
        Some(Schedule {
            actions: solver.schedule(self.point.bytes)?,
            ..self.candidates.sizer.layout(&self.candidate.precisions)
        })
    }
}

impl<'a> Candidates<'a> {
    pub(super) fn new(
        sizer: Sizer<'a>,
        common: Common<'a>,
        regions: &[Vec<Precision>],
        parts: usize,
    ) -> Result<Self> {
        let recomputes = common.surroundings.settings.recomputes();
        let candidate = |precisions: &Vec<Precision>| {
            let costs = sizer.costs(precisions, if recomputes { &Keep::LEVELS } else { &[Keep::All] })?;
            let least_bytes = least_bytes(&costs, recomputes);
            let evaluation = sizer.evaluation_peak(&sizer.layout(precisions))?;
            Ok(Candidate {
                precisions: precisions.clone(),
                costs,
                least_bytes,
                points: OnceCell::new(),
                evaluation,
            })
        };
        let all = regions.iter().map(candidate).collect::<Result<_>>()?;
        Ok(Self { sizer, common, all, parts })
    }

    /// A micro-batch is cut from a whole batch that stays on the host.
    fn batch_bytes(&self) -> u64 {
        let beside = self.parts > 1 && self.common.surroundings.gauge.is_host();
        self.sizer.batch_bytes() + if beside { self.common.whole_batch } else { 0 }
    }

    fn ratio(&self, nanoseconds: u64) -> f64 {
        let Common { update_nanoseconds: update, baseline_nanoseconds: baseline, .. } = self.common;
        (self.parts as f64 * nanoseconds as f64 + update as f64) / (baseline + update).max(1) as f64
    }

    /// The budget that a schedule of `candidate`'s takes, if it takes `bytes` by the solver's count.
    fn need(&self, candidate: &Candidate, bytes: u64) -> Bytes {
        let common = &self.common;
        let lasting =
            common.weights + common.moments + self.batch_bytes() + self.sizer.lasting_gradient_bytes();
        let update = common.totals + candidate.costs.gradients[0] + common.update_workspace;
        let step = (common.totals + bytes).max(update).max(candidate.evaluation);
        common.surroundings.overhead + Bytes::new(lasting + step)
    }

    /// Adds the offers that fit in `budget`, those with more f32 first. With `only_faster`, a candidate
    /// is passed over if it cannot beat one of `offers`.
    pub(super) fn add_offers<'b>(&'b self, offers: &mut Vec<Offer<'b>>, budget: Bytes, only_faster: bool) {
        let other_moments = self.common.other_peak().total;
        let least = self.least();
        for candidate in &self.all {
            let best_ratio = self.ratio(candidate.costs.least_nanoseconds());
            let is_beaten = only_faster && offers.iter().any(|offer| offer.ratio <= best_ratio);
            if is_beaten || self.need(candidate, candidate.least_bytes) > budget {
                continue;
            }
            let recomputes = self.common.surroundings.settings.recomputes();
            for &point in
                candidate.points.get_or_init(|| Solver::new(&candidate.costs, recomputes).points().to_vec())
            {
                let need = self.need(candidate, point.bytes).max(other_moments);
                let ratio = self.ratio(point.nanoseconds);
                // Micro-batches are the last resort: they compete only with recomputation that costs much time.
                if need <= budget && (self.parts == 1 || ratio > FRUGAL_TIME || need == least) {
                    offers.push(Offer { candidates: self, need, ratio, candidate, point });
                }
            }
        }
    }

    /// The least budget that any of them takes.
    pub(super) fn least(&self) -> Bytes {
        let needs = self.all.iter().map(|candidate| self.need(candidate, candidate.least_bytes));
        needs.min().unwrap_or_default().max(self.common.other_peak().total)
    }

    /// The plan for `schedule`, which may come from a file; `None` unless it is one of these candidates'.
    pub(super) fn plan(&self, schedule: Schedule, verdict: Verdict) -> Option<Result<Plan>> {
        let candidate = self.all.iter().find(|candidate| candidate.precisions == schedule.precisions)?;
        let same_layout =
            schedule.stages == self.sizer.stages && schedule.micro_rows == self.sizer.micro_rows;
        let nanoseconds = candidate.costs.time_of(&schedule.actions).filter(|_| same_layout)?;
        Some(self.peak(&schedule, candidate.evaluation).map(|peak| Plan {
            mode: self.common.surroundings.settings.mode,
            fits: verdict.fits,
            budget_bytes: verdict.budget,
            predicted_peak_bytes: peak.total().max(self.common.other_peak().total),
            minimum_budget_bytes: verdict.minimum,
            exact_minimum: verdict.least,
            predicted_time_ratio: self.ratio(nanoseconds),
            micro_batches: self.parts,
            blocks: self.blocks(&schedule, &candidate.costs),
            peak,
            schedule,
            host: self.common.host(),
            other_peak: self.common.other_peak(),
        }))
    }

    fn name(&self, block: usize) -> &str {
        &self.common.surroundings.settings.model.links[block].block.name
    }

    /// What fills the step's highest point. This replays the schedule through the engine, so it does
    /// not rest on the solver's arithmetic.
    fn peak(&self, schedule: &Schedule, evaluation: u64) -> Result<Peak> {
        let footprints = self.sizer.replay(schedule)?;
        let lasting = self.sizer.lasting_gradient_bytes();
        let during = |phase: String, gradients: u64, before: u64, top: u64| Peak {
            phase,
            weights: Bytes::new(self.common.weights),
            optimizer_state: Bytes::new(self.common.moments),
            gradients: Bytes::new(lasting + gradients),
            activations: Bytes::new(before - gradients),
            temporaries: Bytes::new(top - before),
            batch: Bytes::new(self.batch_bytes()),
            overhead: self.common.surroundings.overhead,
        };
        let end = footprints.last().map_or(0, |last| last.after);
        let gradients = self.sizer.store.gradient_bytes() - lasting;
        let update =
            during("the optimizer's update".into(), gradients, end, end + self.common.update_workspace);
        let name = |stage: usize| self.name(schedule.stages[stage].start);
        let actions = schedule.actions.iter().zip(footprints).map(|(action, footprint)| {
            let phase = match *action {
                Action::Advance { to, .. } => format!("the forward up to {}", name(to)),
                Action::Record { stage, .. } => format!("the forward of {}", name(stage)),
                Action::Backward { stage } => format!("the backward of {}", name(stage)),
            };
            during(phase, footprint.gradients, footprint.before, footprint.peak)
        });
        let phases = actions.chain([during("validation".into(), 0, 0, evaluation)]);
        Ok(phases
            .fold(update, |highest, phase| if phase.total() > highest.total() { phase } else { highest }))
    }

    fn blocks(&self, schedule: &Schedule, costs: &Costs) -> Vec<BlockPlan> {
        let passes = schedule.forward_passes();
        let mut keeps = vec![Keep::All; schedule.stages.len()];
        for action in &schedule.actions {
            if let Action::Record { stage, keep } = *action {
                keeps[stage] = keep;
            }
        }
        let blocks = schedule.stages.iter().enumerate().flat_map(|(stage, blocks)| {
            let forward_passes = passes[stage];
            let keep = keeps[stage];
            let kept =
                costs.stages[stage].recordings.iter().find(|way| way.keep == keep).map_or(0, |way| way.kept);
            blocks.clone().map(move |block| BlockPlan {
                name: self.name(block).into(),
                dtype: schedule.precisions[block],
                forward_passes,
                keep,
                kept_bytes: Bytes::new(kept / blocks.len() as u64),
                note: self.sizer.forbids(Constraint::Unrepeatable, block..block + 1).then_some(UNREPEATABLE),
            })
        });
        blocks.collect()
    }
}
