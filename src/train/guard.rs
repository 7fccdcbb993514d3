//! The plan in force, and planning again when the process is about to pass it.

use super::Plan;
use super::planner::Planner;
use super::sharing::{Claim, Share};
use crate::memory::allocator;
use crate::ops::Backend;
use crate::{Budget, Bytes, Error, Result};

/// Times that one step may be planned again. The margin doubles each time.
const REPLANS: u32 = 10;

/// What a piece of work is held to.
#[derive(Clone, Copy)]
pub(super) enum Ceiling {
    Prediction,
    Budget,
}

pub(super) struct Guard {
    pub planner: Planner,
    pub plan: Plan,
    pub replans: u32,
    /// `None` if the memory cannot be measured.
    share: Option<Share>,
    /// Why a user's module was stopped. It may have left the weights locked, so no more steps are taken.
    stopped: Option<String>,
}

impl Guard {
    /// Whether the device can be held to a budget.
    pub(super) fn can_measure(backend: &Backend) -> bool {
        !backend.kernels().gauge().is_host() || allocator::is_installed()
    }

    /// Finds a plan that fits, before anything is allocated. `planned` is one that was made for these settings.
    pub(super) fn new(mut planner: Planner, planned: Option<Plan>) -> Result<Self> {
        let device = planner.backend.kernels().device().location();
        let share = Self::can_measure(&planner.backend).then(|| Share::new(device));
        planner.others = share.as_ref().map(Share::others).unwrap_or_default();
        let planned =
            planned.filter(|plan| plan.peak.overhead == planner.overhead && planner.others.count == 0);
        let plan = planned.map_or_else(|| planner.first_plan(), Ok);
        let plan = planner.require_fit(plan)?;
        let mut guard = Self { planner, plan, replans: 0, share, stopped: None };

        // A GPU that is already too full would refuse the weights, before any step could plan again.
        if !guard.planner.gauge().is_host()
            && let free = guard.planner.gauge().free()?
            && free < guard.plan.predicted_peak()
        {
            guard.planner.budget = Budget::Limit(free);
            guard.replan(&format!("only {free} of the device's memory is free"))?;
        }
        Ok(guard)
    }

    /// Tells the allocator and the other trainers of the plan.
    pub(super) fn settle(&self) -> Result<()> {
        if let Some(share) = &self.share {
            let peak = &self.plan.peak;
            let lasting = peak.weights + peak.optimizer_state + peak.overhead;
            share.claim(Claim {
                budget: (self.planner.settings.budget != Budget::Free).then_some(self.plan.budget()),
                step: peak.total() - lasting,
                least_step: self.plan.exact_minimum - lasting,
            });
        }
        self.planner.gauge().settle(self.plan.predicted_peak(), self.plan.budget())
    }

    /// The plan's budget, or another trainer's if that is lower. `None` if it cannot be measured.
    pub(super) fn budget(&self) -> Option<Bytes> {
        let others = self.share.as_ref()?.others().budget;
        Some(others.map_or(self.plan.budget(), |others| others.min(self.plan.budget())))
    }

    fn replan(&mut self, reason: &str) -> Result<()> {
        self.planner.others = self.share.as_ref().map(Share::others).unwrap_or_default();
        self.plan = self
            .planner
            .require_fit(self.planner.plan())
            .map_err(|error| Error::Budget(format!("{reason}, so {error}")))?;
        self.replans += 1;
        Ok(())
    }

    /// Runs `work`, which changes nothing if it fails, and plans again whenever it is about to pass `ceiling`.
    pub(super) fn run<T>(&mut self, ceiling: Ceiling, work: impl Fn(&Self) -> Result<T>) -> Result<T> {
        if let Some(cause) = &self.stopped {
            return Err(Error::Budget(format!("this trainer can only save, because earlier {cause}")));
        }
        let mut replans = 0;
        let mut device_refused = false;
        loop {
            let limit = match ceiling {
                Ceiling::Prediction => self.budget().map(|_| self.plan.predicted_peak()),
                Ceiling::Budget => self.budget(),
            };
            self.planner.backend.guard(limit);
            let result = work(self);
            let (outside, refused) = self.planner.backend.take_evidence();
            let cause = match result {
                Err(Error::OutOfMemory(cause)) if replans < REPLANS => cause,
                Err(Error::Budget(cause)) => return Err(Error::Budget(self.stopped.insert(cause).clone())),
                other => return other,
            };
            let planner = &mut self.planner;
            let reason = if let Some((wanted, limit)) = refused.zip(limit) {
                let excess = (outside - planner.overhead).max(wanted - limit.max(self.plan.predicted_peak()));
                planner.overhead = planner.overhead + excess + Bytes::mib(1 << replans);
                format!("the process holds {excess} more than was planned for")
            } else if let free = planner.gauge().free()?
                && free < self.plan.budget()
            {
                // The device itself refused: something else has taken part of it.
                if std::mem::replace(&mut device_refused, true) {
                    return Err(Error::OutOfMemory(cause));
                }
                planner.budget = Budget::Limit(free);
                format!("{cause}; {free} of the device is left")
            } else {
                // The device has room, so its capped pool refused, for the gaps between arrays.
                planner.overhead = planner.overhead + Bytes::mib(32 << replans);
                "the device's memory pool is too fragmented for the plan".into()
            };
            self.replan(&reason)?;
            self.settle()?;
            replans += 1;
        }
    }
}
