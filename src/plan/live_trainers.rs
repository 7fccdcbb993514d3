//! The trainers that are alive in this process. A budget is the whole process's, so each must hold them all.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;

use candle_core::DeviceLocation;

use crate::Bytes;

static CLAIMS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// What a trainer asks of the others.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    /// Unless it was left to be whatever is free.
    pub budget: Option<Bytes>,
    /// What a step takes beyond what the trainer always holds: in its plan, and in its leanest.
    pub step: Bytes,
    pub least_step: Bytes,
}

struct Entry {
    id: u64,
    device: DeviceLocation,
    thread: ThreadId,
    claim: Claim,
}

/// What the other trainers on a device ask. What they always hold is in the gauge already.
#[derive(Clone, Copy, Default)]
pub(crate) struct Others {
    pub count: usize,
    /// The lowest of theirs.
    pub budget: Option<Bytes>,
    /// For the steps of those on other threads, which may all run during one of ours.
    pub concurrent: Bytes,
    /// For the step of any one on this thread, which runs between ours and can be planned again.
    pub in_turn: Bytes,
}

fn claims() -> MutexGuard<'static, Vec<Entry>> {
    CLAIMS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Held while a trainer is built, so that two cannot both count on the same room.
pub(crate) fn take_turn() -> MutexGuard<'static, ()> {
    static BUILDING: Mutex<()> = Mutex::new(());
    BUILDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One trainer's place among the others, until it is dropped.
pub(crate) struct Registration {
    id: u64,
    device: DeviceLocation,
}

impl Registration {
    pub(crate) fn new(device: DeviceLocation) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT.fetch_add(1, Relaxed), device }
    }

    /// Replaces any earlier claim.
    pub(crate) fn claim(&self, claim: Claim) {
        let mut claims = claims();
        claims.retain(|entry| entry.id != self.id);
        claims.push(Entry { id: self.id, device: self.device, thread: std::thread::current().id(), claim });
    }

    pub(crate) fn others(&self) -> Others {
        let mut others = Others::default();
        for entry in claims().iter().filter(|entry| entry.id != self.id && entry.device == self.device) {
            others.count += 1;
            others.budget = others.budget.into_iter().chain(entry.claim.budget).min();
            if entry.thread == std::thread::current().id() {
                others.in_turn = others.in_turn.max(entry.claim.least_step);
            } else {
                others.concurrent = others.concurrent + entry.claim.step;
            }
        }
        others
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        claims().retain(|entry| entry.id != self.id);
    }
}
