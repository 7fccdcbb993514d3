//! From settings to a trainer: plans, checks users' modules, allocates, loads and warms up.

use super::guard::Guard;
use super::notices::Notices;
use super::planner::Planner;
use super::progress::Progress;
use super::settings::Settings;
use super::start::Start;
use super::state::State;
use super::{Plan, Trainer, sharing};
use crate::Result;
use crate::autograd::{Checks, Store};
use crate::memory::allocator;
use crate::ops::Backend;
use crate::optim::Moments;
use crate::random::Key;

/// What only building needs.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub start: Start,
    pub seed: u64,
    pub checks: Checks,
    /// A plan for these settings, so that building need not make it again.
    pub planned: Option<Plan>,
    /// Whether the program prints the trainer's notices itself.
    pub quiet: bool,
}

impl Default for Launch {
    fn default() -> Self {
        Self { start: Start::default(), seed: 0, checks: Checks::All, planned: None, quiet: false }
    }
}

impl Launch {
    pub(super) fn trainer(mut self, settings: Settings, backend: Backend) -> Result<Trainer> {
        let is_shared = !backend.kernels().gauge().is_host() || allocator::is_installed();
        let _turn = is_shared.then(sharing::take_turn);
        let mut notices = Notices::new(self.quiet);
        self.start.notices.drain(..).for_each(|notice| notices.add(notice));
        if let Some(checkpoint) = &self.start.checkpoint
            && let Some(notice) = State::read(checkpoint)?.check_optimizer(checkpoint, &settings.optimizer)?
        {
            notices.add(notice);
        }

        let guard = Guard::new(Planner::new(settings, backend)?, self.planned)?;
        let Planner { settings, backend, .. } = &guard.planner;
        guard.planner.check_modules(&guard.plan, self.checks)?;
        let weights = self.start.take_weights(&settings.model.parameters)?;
        guard.settle()?;
        guard.planner.gauge().read();

        let store = Store::new(settings.model.parameters.clone(), backend)?;
        let key = Key::new(self.seed).named("weights");
        if let Some(weights) = weights {
            weights.load(&store, key)?;
            weights.notices.iter().for_each(|notice| notices.add(notice.clone()));
        } else if self.start.checkpoint.is_none() {
            store.parameters.iter().try_for_each(|(parameter, _)| store.initialise(parameter, key))?;
        }
        let moments = Moments::new(&settings.optimizer, backend, &store)?;
        let loading = Some(guard.planner.gauge().read());

        let progress = Progress::default();
        let mut trainer = Trainer { guard, store, moments, progress, seed: self.seed, loading, notices };
        trainer.warm_up()?;
        // Only now: the warm-up's update adds zero, which would turn a saved -0 into 0.
        if let Some(checkpoint) = &self.start.checkpoint {
            trainer.restore(checkpoint)?;
        }
        Ok(trainer)
    }
}
