//! From settings to a trainer: plans, checks users' modules, allocates, loads and warms up.

use super::guard::Guard;
use super::notices::Notices;
use super::planner::Planner;
use super::progress::Progress;
use super::settings::Settings;
use super::start::Start;
use super::state::State;
use super::tuning::Base;
use super::warm_up::Listener;
use super::{Plan, Trainer, sharing};
use crate::autograd::{Checks, Role, Store};
use crate::ops::Backend;
use crate::optim::Moments;
use crate::random::Key;
use crate::{NamedMetrics, Result};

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
    pub listener: Option<Listener>,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            start: Start::default(),
            seed: 0,
            checks: Checks::All,
            planned: None,
            quiet: false,
            listener: None,
        }
    }
}

impl Launch {
    pub(super) fn trainer(mut self, settings: Settings, backend: Backend) -> Result<Trainer> {
        let _turn = Guard::can_measure(&backend).then(sharing::take_turn);
        let mut notices = Notices::new(self.quiet);
        notices.silent = settings.silent;
        self.start.notices.drain(..).for_each(|notice| notices.add(notice));
        let resumed = self.start.checkpoint.clone();
        let resumed = resumed
            .map(|checkpoint| State::read(&checkpoint).map(|state| (checkpoint, state)))
            .transpose()?;
        if let Some((checkpoint, state)) = &resumed
            && let Some(notice) = state.check_optimizer(checkpoint, &settings.optimizer)?
        {
            notices.add(notice);
        }

        let seed = resumed.as_ref().map_or(self.seed, |(_, state)| state.seed);
        let planner = Planner::new(settings, backend)?;
        planner.agree_on_settings(seed)?;
        if self.planned.is_none() {
            planner.check_dealing()?;
        }
        let guard = Guard::new(planner, self.planned)?;
        let Planner { settings, backend, .. } = &guard.planner;
        guard.planner.check_modules(&guard.plan, self.checks)?;
        self.start.open_base(&settings.model.parameters)?;
        guard.plan.offload.check_room(&settings.offload)?;
        guard.settle()?;
        guard.planner.gauge().read();

        let folder = settings.offload.folder.clone();
        let store = Store::placed(settings.model.parameters.clone(), backend, &guard.plan.placement, folder)?;
        let key = Key::new(seed).named("weights");
        let initial = &self.start.initial;
        // The warm-up's update adds zero, which would turn a saved -0 into 0. So what it trains is restored after it.
        let is_early = |role| resumed.is_none() || role == Role::Frozen;
        let frozen = initial.load(&store, key, |declared| is_early(declared.role))?;
        initial.check_frozen(&frozen)?;
        if let Base::Weights(weights) = &initial.base {
            weights
                .notices
                .iter()
                .filter(|_| resumed.is_none())
                .for_each(|notice| notices.add(notice.clone()));
        }
        let moments = Moments::new(&settings.optimizer, &store)?;

        let mut trainer = Trainer {
            loading: Some(guard.planner.gauge().read()),
            frozen_weights: store.parameters.has_adapters().then_some(frozen),
            progress: Progress::default(),
            shared: Default::default(),
            failed_update: None,
            has_warned: false,
            pending: None,
            fixed_rate: None,
            named: NamedMetrics::default(),
            load_report: self.start.report(&store.parameters),
            guard,
            store,
            moments,
            seed,
            notices,
        };
        trainer.warm_up(self.listener.as_ref())?;
        if let Some((checkpoint, state)) = &resumed {
            initial.load(&trainer.store, key, |declared| !is_early(declared.role))?;
            trainer.restore(checkpoint, state)?;
        }
        trainer.agree_on_start()?;
        Ok(trainer)
    }
}
