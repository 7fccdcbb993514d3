//! Runs a user's code under a watch on its memory, and words its failures.

use crate::error::message_of;
use crate::memory::watch::{self, Limits, Stopped, Usage};
use crate::{Error, Result};

/// Runs `work` for the module called `name`. A stop is [`Error::Budget`].
pub(super) fn watched<T: 'static>(
    name: &str,
    limits: Limits,
    work: impl FnOnce() -> Result<T> + 'static,
) -> Result<(T, Usage)> {
    match watch::run(limits, work) {
        Ok((result, usage)) => Ok((result?, usage)),
        Err(Stopped { held, refused }) => Err(Error::budget(format!(
            "the budget is too small: `{name}` was stopped before it passed it, when it held {held} and asked for \
             {refused} more\nCandle cannot be made to free that, so start the program again with a larger budget, \
             smaller inputs, or the module in several blocks"
        ))),
    }
}

/// A failure of the user's code, unless the device is merely full. `context` is given Candle's message.
pub(super) fn blame(cause: candle_core::Error, context: impl FnOnce(&str) -> String) -> Error {
    match Error::from(cause) {
        Error::Candle(cause) => {
            let message = message_of(&cause);
            Error::Model(format!("{}: {message}", context(&message)))
        }
        full => full,
    }
}
