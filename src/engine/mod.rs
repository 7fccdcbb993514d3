//! Chains of blocks: how they are declared, what they cost, and how a schedule runs them.

mod batch;
pub(crate) mod cut;
mod measure;
mod model;
mod run;
mod schedule;

pub use batch::Batch;
pub(crate) use measure::Sizer;
pub use model::{Block, Model};
pub(crate) use run::Run;
pub(crate) use schedule::{Precision, Schedule};
