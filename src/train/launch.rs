//! From settings to a trainer: plans, checks users' modules, allocates, loads and warms up.

use super::Trainer;
use super::guard::Guard;
use super::progress::Progress;
use super::state::SavedState;
use super::warm_up::Listener;
use crate::ops::Backend;
use crate::optim::Moments;
use crate::params::{Role, Store};
use crate::plan::{Plan, Planner, Settings, take_turn};
use crate::random::Key;
use crate::tape::Checks;
use crate::weights::Loader;
use crate::{NamedMetrics, Result};

/// What only building needs.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub loader: Loader,
    pub seed: u64,
    pub checks: Checks,
    /// A plan for these settings, so that building need not make it again.
    pub planned: Option<Plan>,
    pub listener: Option<Listener>,
}

impl Default for Launch {
    fn default() -> Self {
        Self { loader: Loader::default(), seed: 0, checks: Checks::All, planned: None, listener: None }
    }
}

impl Launch {
    pub(super) fn trainer(mut self, settings: Settings, backend: Backend) -> Result<Trainer> {
        let _turn = backend.can_measure().then(take_turn);
        let mut notices = settings.notices.clone();
        let resumed = self.loader.checkpoint.clone();
        let resumed = resumed
            .map(|checkpoint| SavedState::read(&checkpoint).map(|state| (checkpoint, state)))
            .transpose()?;
        if let Some((checkpoint, state)) = &resumed {
            self.loader.notices.extend(state.check_optimizer(checkpoint, &settings.optimizer)?);
        }

        let seed = resumed.as_ref().map_or(self.seed, |(_, state)| state.seed);
        let planner = Planner::new(settings, backend)?;
        planner.agree_on_settings(seed)?;
        if self.planned.is_none() {
            planner.check_sharding()?;
        }
        let guard = Guard::new(planner, self.planned)?;
        let Planner { settings, backend, .. } = &guard.planner;
        guard.planner.check_modules(&guard.plan, self.checks)?;
        self.loader.open_base(&settings.model.parameters)?;
        notices.extend(self.loader.notices.drain(..));
        guard.plan.offload.check_room(&settings.offload)?;
        guard.settle()?;
        guard.planner.gauge().read();

        let folder = settings.offload.folder.clone();
        let store = Store::placed(settings.model.parameters.clone(), backend, &guard.plan.placement, folder)?;
        let key = Key::new(seed).named("weights");
        let initial = &self.loader.initial;
        // The warm-up's update adds zero, which would turn a saved -0 into 0. So what it trains is restored after it.
        let is_early = |role| resumed.is_none() || role == Role::Frozen;
        let frozen = initial.load(&store, key, |declared| is_early(declared.role))?;
        initial.check_frozen(&frozen)?;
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
            load_report: self.loader.report(&store.parameters),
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
