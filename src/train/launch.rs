//! From settings to a trainer: plans, checks users' modules, allocates, loads and warms up.

use std::cell::Cell;

use super::guard::Guard;
use super::model_state::ModelState;
use super::progress::Progress;
use super::state::SavedState;
use super::trainer::{Reports, Trainer, Updates};
use super::warm_up::Listener;
use crate::Result;
use crate::ops::Backend;
use crate::optim::Moments;
use crate::params::{Role, Store};
use crate::plan::{Plan, Planner, Settings, take_turn};
use crate::random::Key;
use crate::tape::Checks;
use crate::weights::Loader;

/// What only building needs.
#[derive(Clone, Debug, Default)]
pub(super) struct Launch {
    pub seed: u64,
    pub checks: Checks,
    /// A plan for these settings, so that building need not make it again.
    pub planned: Option<Plan>,
    pub listener: Option<Listener>,
}

impl Launch {
    /// `saved` is the state in the checkpoint that the `loader` has found.
    pub(super) fn trainer(
        self,
        settings: Settings,
        mut loader: Loader,
        saved: Option<SavedState>,
        backend: Backend,
    ) -> Result<Trainer> {
        let _turn = backend.can_measure().then(take_turn);
        let mut notices = settings.notices.clone();
        let resumed = loader.checkpoint.clone().zip(saved);
        if let Some((checkpoint, state)) = &resumed {
            loader.notices.extend(state.check_optimizer(checkpoint, &settings.optimizer)?);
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
        loader.open_base(&settings.model.parameters)?;
        notices.extend(loader.notices.drain(..));
        guard.plan.offload.check_room(&settings.offload)?;
        guard.settle()?;
        guard.planner.gauge().read();

        let folder = settings.offload.folder.clone();
        let store = Store::placed(settings.model.parameters.clone(), backend, &guard.plan.placement, folder)?;
        let key = Key::new(seed).named("weights");
        // The warm-up's update adds zero, which would turn a saved -0 into 0. So what it trains is restored after it.
        let is_early = |role| resumed.is_none() || role == Role::Frozen;
        let frozen = loader.load(&store, key, |declared| is_early(declared.role))?;
        loader.check_frozen(&frozen)?;
        let moments = Moments::new(&settings.optimizer, &store)?;

        let loading = Some(guard.planner.gauge().read());
        let reports =
            Reports { notices, loading, load_report: loader.report(&store.parameters), ..Reports::default() };
        let frozen_weights = store.parameters.has_adapters().then_some(frozen);
        let model = ModelState {
            store,
            moments,
            progress: Progress::default(),
            seed,
            frozen_weights,
            shared: Cell::default(),
        };
        let mut trainer = Trainer { guard, model, updates: Updates::default(), reports };
        trainer.warm_up(self.listener.as_ref())?;
        if let Some((checkpoint, state)) = &resumed {
            loader.load(&trainer.model.store, key, |declared| !is_early(declared.role))?;
            trainer.restore(checkpoint, state)?;
        }
        trainer.agree_on_start()?;
        Ok(trainer)
    }
}
