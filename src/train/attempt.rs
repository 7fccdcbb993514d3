//! One try at a batch, which the guard may repeat under another plan.

use std::cell::RefCell;

use super::guard::Guard;
use super::progress::Progress;
use crate::engine::Precision;
use crate::ops::total;
use crate::optim::Moments;
use crate::params::{Gradients, Staged, Store};
use crate::plan::{Plan, Stepper};
use crate::random::Key;
use crate::tape::Session;
use crate::trace::Tracer;
use crate::{Batch, NamedMetrics, Processes, Result};

/// A forward and backward that has changed nothing yet.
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

/// What a pass reads of a trainer besides its guard, which may change the plan between two tries.
#[derive(Clone, Copy)]
pub(super) struct ModelState<'a> {
    pub store: &'a Store,
    moments: &'a Moments,
    pub progress: Progress,
    seed: u64,
    after_block: &'a dyn Fn(),
}

pub(super) fn stepper(guard: &Guard) -> Stepper<'_> {
    guard.planner.settings.stepper(&guard.plan.schedule)
}

pub(super) fn uses_f16(plan: &Plan) -> bool {
    plan.schedule.precisions.contains(&Precision::F16)
}

impl<'a> ModelState<'a> {
    pub(super) fn new(store: &'a Store, moments: &'a Moments, progress: Progress, seed: u64) -> Self {
        Self { store, moments, progress, seed, after_block: &|| () }
    }

    /// See [`Session::after_block`].
    pub(super) fn calling(self, after_block: &'a dyn Fn()) -> Self {
        Self { after_block, ..self }
    }

    pub(super) fn session(self, guard: &'a Guard, loss_scale: f32) -> Result<Session<'a>> {
        self.moments.arrange(self.store, &guard.plan.placement)?;
        let key = Key::new(self.seed).named("dropout").child(self.progress.steps);
        let session = Session::new(&guard.planner.backend, self.store, loss_scale, key)?;
        Ok(Session { budget: guard.budget(), after_block: self.after_block, ..session })
    }

    pub(super) fn attempt(self, guard: &'a Guard, batch: &Batch, traced: bool) -> Result<Attempt> {
        let scale = self.progress.scaler.scale(uses_f16(&guard.plan));
        let stepper = stepper(guard);
        let tracer = traced.then(|| {
            stepper.tracer(&guard.planner.backend, batch, guard.planner.overhead + guard.plan.read_ahead)
        });
        let session = self.session(guard, scale)?;
        let session = Session { tracer: tracer.as_ref(), ..session };
        let gradients = stepper.gradients(&session, batch, scale)?;
        let attempt = Attempt::of(&session, gradients)?;
        Ok(Attempt { tracer: tracer.map(RefCell::into_inner), ..attempt })
    }
}
