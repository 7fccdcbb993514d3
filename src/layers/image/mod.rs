//! Layers over channels-last images.

mod conv;
mod pixels;
mod pool;
mod stem;
mod upsample;

pub use conv::Conv2d;
pub use stem::ImageStem;
