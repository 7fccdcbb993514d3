//! A trainer: it proves its plan in a warm-up, takes steps, and plans again if the process is about to pass the budget.

mod accumulation;
mod attempt;
mod builder;
mod distributed;
mod guard;
mod launch;
mod metrics;
mod model_state;
mod predicting;
mod profile;
mod progress;
mod saving;
mod setters;
mod state;
mod tensors;
#[cfg(test)]
mod tests;
mod trainer;
mod upload;
mod warm_up;

pub use builder::TrainerBuilder;
pub use metrics::{Metrics, Step};
pub(crate) use setters::shared_setters;
pub use state::SavedState;
pub use trainer::Trainer;
