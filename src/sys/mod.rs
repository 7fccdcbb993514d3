//! Every call to the operating system that the standard library does not make portable, and parallel loops.
//!
//! `docs/systems.md` says how the systems differ. The feature `sys-fallback` makes Linux take the
//! path of a system that has no `/proc`, under Windows' rules for pages and file cursors.

pub(crate) mod file;
pub(crate) mod folder;
pub(crate) mod memory;
pub(crate) mod processors;
#[cfg(unix)]
mod switch;
pub(crate) mod team;
