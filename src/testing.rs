//! What the library's unit tests share.

use candle_core::Device;

use crate::Result;
use crate::ops::Backend;

pub(crate) fn cpu() -> Backend {
    Backend::tuned(&Device::Cpu).unwrap()
}

/// The outcome must be an error whose message has all the `phrases`.
#[track_caller]
pub(crate) fn assert_refused<T>(outcome: Result<T>, phrases: &[&str]) {
    let message = outcome.map(drop).unwrap_err().to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}
