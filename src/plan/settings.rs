//! What planning and stepping are told, once a builder has been checked.

use std::path::PathBuf;

use candle_core::{DType, Device};

use super::step::Stepper;
use crate::engine::{Precision, Schedule};
use crate::memory::HostUse;
use crate::ops::Backend;
use crate::optim::Groups;
use crate::weights::Tuning;
use crate::{Batch, Budget, Bytes, Half, Mode, Model, Notices, Optimizer, OptimizerKind, Processes};

/// What the user allows to be offloaded, and where.
#[derive(Clone, Debug)]
pub(crate) struct OffloadPolicy {
    pub allowed: bool,
    pub folder: Option<PathBuf>,
    /// What a GPU's host can pin. `None` is whatever this machine has.
    pub host: Option<Bytes>,
}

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
    /// Every eligible block before `end` in 16 bits.
    pub(crate) fn half_before(&self, backend: &Backend, end: usize) -> Vec<Precision> {
        let half = match (self.half, backend.kernels().best_half()) {
            (Half::Bf16, _) | (Half::Auto, DType::BF16) => Precision::Bf16,
            _ => Precision::F16,
        };
        let links = self.model.links.iter().enumerate();
        links
            .map(|(index, link)| if index < end && !link.block.f32_only { half } else { Precision::F32 })
            .collect()
    }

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

    /// The budget, if one is named and it is of the host's memory, as on this `device`.
    pub(crate) fn host_budget(&self, device: &Device) -> Option<Bytes> {
        if let Budget::Limit(limit) = self.budget { device.is_cpu().then_some(limit) } else { None }
    }

    pub(crate) fn stepper<'a>(&'a self, schedule: &'a Schedule) -> Stepper<'a> {
        Stepper { model: &self.model, largest: &self.largest, schedule }
    }

    pub(crate) fn recomputes(&self) -> bool {
        !matches!(self.mode, Mode::Baseline | Mode::Amp)
    }
}
