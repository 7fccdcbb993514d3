//! Budgets, the counting allocator, and what the operating system says of this process.

pub(crate) mod allocator;
mod budget;
mod gauge;
mod host_use;
mod pages;
mod stoppable;
pub(crate) mod system;
pub(crate) mod watch;

pub use allocator::Allocator;
pub use budget::Budget;
pub(crate) use gauge::{Gauge, HostGauge, Reading};
pub use host_use::{HostUse, Part};
pub use system::{peak_resident, pinnable};

use crate::Bytes;

/// What a CPU budget sets aside for the program itself, with no model and no data.
pub fn overhead() -> Bytes {
    HostGauge::default().overhead()
}

/// What [`Budget::Free`] stands for on the CPU.
pub fn free() -> crate::Result<Bytes> {
    HostGauge::default().free()
}

/// Runs `work` on this thread, or gives `None` if it was about to allocate `most` more than there is now.
/// Work that is stopped never goes on, and what it had allocated stays allocated. It needs the [`Allocator`].
pub fn within<T: 'static>(most: Bytes, work: impl FnOnce() -> T + 'static) -> Option<T> {
    let limits = watch::Limits { ceiling: Some(Allocator::allocated() + most), keeps_curve: false };
    watch::run(limits, work).ok().map(|(result, _)| result)
}
