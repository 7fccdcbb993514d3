//! From settings to a trainer: plans, checks users' modules, allocates, loads and warms up.

use std::cell::Cell;

use super::builder::TrainerBuilder;
use super::guard::Guard;
use super::model_state::ModelState;
use super::progress::Progress;
use super::state::SavedState;
use super::trainer::{Reports, Trainer, Updates};
use crate::Result;
use crate::ops::Backend;
use crate::optim::Moments;
use crate::params::{Role, Store};
use crate::plan::{Planner, take_turn};
use crate::random::Key;

impl TrainerBuilder {
    /// `saved` is the state in the checkpoint that the loader has found.
    pub(super) fn launch(self, saved: Option<SavedState>, backend: Backend) -> Result<Trainer> {
        let Self { settings, mut loader, seed, checks, planned, listener, .. } = self;
        let _turn = backend.can_measure().then(take_turn);
        let mut notices = settings.notices.clone();
        let resumed = loader.checkpoint.clone().zip(saved);
        if let Some((checkpoint, state)) = &resumed {
            loader.notices.extend(state.check_optimizer(checkpoint, &settings.optimizer)?);
        }

        let seed = resumed.as_ref().map_or(seed, |(_, state)| state.seed);
        let planner = Planner::new(settings, backend)?;
        planner.agree_on_settings(seed)?;
        if planned.is_none() {
            planner.check_sharding()?;
        }
        let guard = Guard::new(planner, planned)?;
        let Planner { settings, backend, .. } = &guard.planner;
        guard.planner.check_modules(&guard.plan, checks)?;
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
        trainer.warm_up(listener.as_ref())?;
        if let Some((checkpoint, state)) = &resumed {
            loader.load(&trainer.model.store, key, |declared| !is_early(declared.role))?;
            trainer.restore(checkpoint, state)?;
        }
        trainer.agree_on_start()?;
        Ok(trainer)
    }
}
