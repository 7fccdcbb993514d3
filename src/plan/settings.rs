//! What planning and stepping are told, once a builder has been checked.

use super::offloading::{Offload, OffloadPolicy};
use super::step::Stepper;
use crate::engine::Schedule;
use crate::memory::HostUse;
use crate::optim::Groups;
use crate::weights::Tuning;
use crate::{
    Batch, Budget, Bytes, Half, Mode, Model, Notices, Optimizer, OptimizerKind, OptimizerState, Processes,
};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub model: Model,
    /// Among several processes, the most that one runs of the `whole_batch`.
    pub largest: Batch,
    pub whole_batch: Option<Batch>,
    pub processes: Processes,
    pub optimizer: Optimizer,
    pub groups: Groups,
    pub budget: Budget,
    pub mode: Mode,
    pub half: Half,
    pub tuning: Tuning,
    pub offload: OffloadPolicy,
    /// What the rest of the program will hold.
    pub reserve: Bytes,
    /// More that the program could use, to make the next batch during a step. A tight budget does without.
    pub read_ahead: Bytes,
    /// What reading the input has taken, and what to call the parts of that and of `reserve`.
    pub host: HostUse,
    /// Whether `checkpoint` and `both` take the least memory even when a budget is named.
    pub frugal: bool,
    /// An earlier run's schedule, to be used for as long as it is valid and fits.
    pub schedule: Option<Schedule>,
    pub notices: Notices,
}

impl Settings {
    pub(crate) fn new(model: Model, largest: Batch) -> Self {
        Self {
            model,
            largest,
            whole_batch: None,
            processes: Processes::default(),
            optimizer: Optimizer::new(OptimizerKind::Sgd),
            budget: Budget::Free,
            mode: Mode::Auto,
            half: Half::Auto,
            tuning: Tuning::default(),
            offload: OffloadPolicy { allowed: true, folder: None, host: None },
            reserve: Bytes::default(),
            read_ahead: Bytes::default(),
            host: HostUse::default(),
            frugal: false,
            schedule: None,
            groups: Groups::default(),
            notices: Notices::default(),
        }
    }

    pub(crate) fn stepper<'a>(&'a self, schedule: &'a Schedule) -> Stepper<'a> {
        Stepper { model: &self.model, largest: &self.largest, schedule }
    }

    /// The settings that would lower the state which a plan leaves on the device, the exact ones first.
    pub(super) fn hints(&self, plan: &Offload) -> Vec<&'static str> {
        let has_moments = plan.optimizer_state.device.get() > 0;
        let hints = [
            (!self.offload.allowed, "allowing offloading"),
            (self.offload.folder.is_none() && plan.host_bytes.get() == 0, "a folder to offload to"),
            (self.tuning.lora.is_none() && self.model.parameters.linears().count() > 1, "LoRA"),
            (has_moments && self.optimizer.state == OptimizerState::F32, "optimizer state in int8"),
        ];
        hints.into_iter().filter_map(|(applies, hint)| applies.then_some(hint)).collect()
    }

    pub(crate) fn recomputes(&self) -> bool {
        !matches!(self.mode, Mode::Baseline | Mode::Amp)
    }
}
