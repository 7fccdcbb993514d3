//! The minimum that a refusal carries.

use crate::{Bytes, Error};

impl Error {
    /// The smallest budget that would do, if this is a refusal to build in a smaller one.
    ///
    /// `None` also if the budget was too small even to measure a [`Foreign`](crate::layers::Foreign) module.
    pub fn minimum_budget(&self) -> Option<Bytes> {
        // The variant is released with a message alone, and every refusal gives the bytes in it.
        let Self::Budget(message) = self else { return None };
        let (_, figure) = message.split_once("the minimum is ")?;
        let (_, bytes) = figure.lines().next()?.split_once('(')?;
        bytes.split_once(" bytes)")?.0.parse().ok().map(Bytes::new)
    }
}
