//! Exit statuses besides success.

pub(super) const FAILED: u8 = 1;
pub(super) const BAD_INPUT: u8 = 2;
pub(super) const BUDGET: u8 = 3;
pub(super) const INTERRUPTED: u8 = 130;
