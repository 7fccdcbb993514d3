//! Planning a model's step for a budget, proving the plan in a warm-up, and taking steps.
//!
//! A builder gathers `Settings`. The `Planner` turns them into a plan, the `Stepper` carries one out,
//! and the `Guard` plans again if the process is about to pass it.

mod agreeing;
#[cfg(feature = "cli")]
mod ahead;
mod attempt;
mod builder;
mod candidates;
mod chosen;
mod common;
mod description;
mod exchange;
mod gathering;
mod guard;
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
mod inference;
mod launch;
mod metrics;
mod minimum;
mod notices;
mod offloading;
mod open;
mod pending;
mod planner;
mod predicting;
mod predictor;
mod profile;
mod progress;
mod refusal;
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
mod saving;
mod settings;
mod sharing;
mod start;
mod state;
mod step;
#[cfg(feature = "cli")]
mod sweep;
#[cfg(test)]
mod tests;
mod trainer;
mod tuning;
mod warm_up;

pub use builder::TrainerBuilder;
pub use description::{BlockPlan, Plan};
#[cfg(feature = "cli")]
pub(crate) use inference::{ForwardPass, Inference, Limits, Loading};
pub use metrics::{Metrics, Step};
#[cfg(feature = "cli")]
pub(crate) use offloading::{Leave, pinnable};
pub use predictor::{Predictor, PredictorBuilder};
#[cfg(feature = "cli")]
pub(crate) use refusal::{HostUse, Part};
#[cfg(feature = "cli")]
pub(crate) use state::State;
#[cfg(feature = "cli")]
pub(crate) use sweep::Tradeoff;
pub use trainer::Trainer;
#[cfg(feature = "cli")]
pub(crate) use tuning::{Base, Tuning};
