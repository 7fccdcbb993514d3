//! The terms on which a sizing pass may run users' modules for real, at a tiny batch.

use std::cell::Cell;
use std::io::Write;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::Bytes;
use crate::memory::system;
use crate::ops::Backend;

/// What running modules has left in this process for good: Candle's code, threads and their buffers.
static RESIDUE: AtomicU64 = AtomicU64::new(0);

/// What to check of each module, besides measuring it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Checks {
    #[default]
    Nothing,
    /// Only what proves its result wrong.
    Result,
    /// Its gradients too.
    All,
}

#[derive(Clone, Default)]
pub(crate) struct Probing {
    pub budget: Option<Bytes>,
    pub checks: Checks,
    /// Whether this is for a trainer, and not for predictions alone.
    pub trains: bool,
    /// The blocks whose gradients are not checked.
    pub unaudited: Vec<usize>,
    /// Since when it has run or last reported. `None` if it is to say nothing.
    pub silent_since: Option<Rc<Cell<Instant>>>,
    /// The most that measuring or checking any one module takes. No lower budget can be met.
    pub most_held: Rc<Cell<Bytes>>,
}

impl Probing {
    /// Kept back for the code and the threads that a first run brings in.
    pub(crate) const MARGIN: Bytes = Bytes::mib(4);

    /// What a budget allows for [`Self::residue`].
    pub(crate) fn allowance() -> Bytes {
        Bytes::mib(2 + rayon::current_num_threads() as u64)
    }

    /// A plan that counted this as the program's own would refuse the minimum that an earlier plan gave.
    pub(crate) fn residue() -> Bytes {
        Bytes::new(RESIDUE.load(Relaxed)).min(Self::allowance() + Self::MARGIN)
    }

    pub(crate) fn checks_for(&self, block: usize) -> Checks {
        let skips_audit = self.checks == Checks::All && self.unaudited.contains(&block);
        if skips_audit { Checks::Result } else { self.checks }
    }

    /// Says on standard error what is being done, if nothing has been said for a while.
    pub(crate) fn report(&self, doing: impl FnOnce() -> String) {
        const WHILE: Duration = Duration::from_secs(2);
        if let Some(since) = self.silent_since.as_ref().filter(|since| since.get().elapsed() >= WHILE) {
            since.set(Instant::now());
            // Nobody is left to tell if this fails.
            let _ = writeln!(std::io::stderr(), "ckpt-train: {}", doing());
        }
    }

    pub(crate) fn note_held(&self, bytes: u64) {
        self.most_held.update(|most| most.max(Bytes::new(bytes)));
    }

    /// Calls `probe` with how much of the host's memory it may take.
    pub(crate) fn run<T>(&self, backend: &Backend, probe: impl FnOnce(Bytes) -> T) -> T {
        let gauge = backend.kernels().gauge();
        let free = || system::available().unwrap_or(Bytes::new(u64::MAX));
        if !gauge.is_host() {
            return probe(free());
        }
        gauge.refresh();
        let before = gauge.held();
        let result = probe(self.budget.map_or_else(free, |budget| budget - before) - Self::MARGIN);
        gauge.refresh();
        RESIDUE.fetch_add((gauge.held() - before).get(), Relaxed);
        result
    }
}
