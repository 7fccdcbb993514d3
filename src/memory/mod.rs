//! Sizes, the counting allocator, and what the operating system says of this process.

pub(crate) mod allocator;
mod bytes;
mod gauge;
mod pages;
mod stoppable;
pub(crate) mod system;
pub(crate) mod watch;

pub use allocator::Allocator;
pub use bytes::{Budget, Bytes};
pub(crate) use gauge::{Gauge, HostGauge, Reading};
