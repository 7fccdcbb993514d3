//! A training run: its loop, its checkpoints and its metrics.

pub(crate) mod interrupt;
pub(crate) mod log;
pub(crate) mod metrics;
pub(crate) mod outcome;
pub(crate) mod patience;
pub(crate) mod record;
pub(crate) mod retention;
mod series;
pub(crate) mod signals;
pub(crate) mod start;
pub(crate) mod training;
