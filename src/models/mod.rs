//! The built-in networks, written against the public API as a user would write theirs.

pub(crate) mod bert;
#[cfg(feature = "cli")]
pub(crate) mod char_rnn;
pub(crate) mod encoder;
mod head;
#[cfg(feature = "cli")]
pub(crate) mod llama;
pub(crate) mod resnet;
pub(crate) mod seq2seq;
mod spans;
pub(crate) mod vit;

/// A language model's target where a row has run out of text. It adds nothing to the loss.
#[cfg(feature = "cli")]
pub(crate) const NO_TARGET: u32 = u32::MAX;
