//! Normalisation.

mod batch;
mod group;
mod layer;
mod rms;

pub use batch::BatchNorm;
pub(crate) use batch::Constants;
pub use group::GroupNorm;
pub use layer::LayerNorm;
pub use rms::RmsNorm;
