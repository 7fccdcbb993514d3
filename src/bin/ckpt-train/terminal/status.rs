//! Exit statuses besides success.

pub(crate) const FAILED: u8 = 1;
pub(crate) const BAD_INPUT: u8 = 2;
pub(crate) const BUDGET: u8 = 3;
pub(crate) const INTERRUPTED: u8 = 130;
