//! Planning a model's step for a budget, proving the plan in a warm-up, and taking steps.

mod builder;
mod description;
#[cfg(feature = "cli")]
mod inference;
mod pass;
mod planner;
mod profile;
mod refusal;
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
mod saving;
mod scaler;
mod survey;
#[cfg(feature = "cli")]
mod sweep;
#[cfg(test)]
mod tests;
mod trainer;

pub use builder::TrainerBuilder;
pub use description::{BlockPlan, Plan};
#[cfg(feature = "cli")]
pub(crate) use inference::{ForwardPass, Inference, Limits};
#[cfg(feature = "cli")]
pub(crate) use refusal::{HostUse, Part};
#[cfg(feature = "cli")]
pub(crate) use saving::State;
#[cfg(feature = "cli")]
pub(crate) use sweep::Tradeoff;
pub use trainer::{Metrics, Step, Trainer};
