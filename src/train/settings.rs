//! What planning and stepping are told, once a builder has been checked.

use super::refusal::HostUse;
use crate::engine::Schedule;
use crate::{Batch, Budget, Bytes, Half, Mode, Model, Optimizer, OptimizerKind};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub model: Model,
    pub largest: Batch,
    pub optimizer: Optimizer,
    pub budget: Budget,
    pub mode: Mode,
    pub half: Half,
    /// What the rest of the program will hold.
    pub reserve: Bytes,
    /// What reading the input has taken, and what to call the parts of that and of `reserve`.
    pub host: HostUse,
    /// Whether `checkpoint` and `both` take the least memory even when a budget is named.
    pub frugal: bool,
    /// An earlier run's schedule, to be used for as long as it is valid and fits.
    pub schedule: Option<Schedule>,
}

impl Settings {
    pub(super) fn new(model: Model, largest: Batch) -> Self {
        Self {
            model,
            largest,
            optimizer: Optimizer::new(OptimizerKind::Sgd),
            budget: Budget::Free,
            mode: Mode::Auto,
            half: Half::Auto,
            reserve: Bytes::default(),
            host: HostUse::default(),
            frugal: false,
            schedule: None,
        }
    }

    pub(super) fn recomputes(&self) -> bool {
        !matches!(self.mode, Mode::Baseline | Mode::Amp)
    }
}
