//! The command, run as a user runs it. The library's own tests are in `../library`.

mod budget;
mod checkpoints;
mod commands;
mod folder;
#[cfg(all(feature = "hub", unix))]
mod hub;
#[cfg(target_os = "linux")]
mod input;
mod language;
mod parity;
mod peak;
mod profile;
#[path = "../pytorch/mod.rs"]
mod pytorch;
