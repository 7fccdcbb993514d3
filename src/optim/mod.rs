//! Optimizers that update in place, with PyTorch's rules and defaults.

mod moments;
mod settings;

pub(crate) use moments::Moments;
pub use settings::Optimizer;
