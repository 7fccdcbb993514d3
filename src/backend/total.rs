//! Where each figure lies in a step's `totals`, an f64 array that is read back once.

/// The summed loss.
pub(crate) const LOSS: usize = 0;
/// How many targets had the highest logit.
pub(crate) const CORRECT: usize = 1;
/// The gradients' squared norm.
pub(crate) const SQUARES: usize = 2;
/// Zero while healthy; set to one by a call that meets an id out of range, which it skips.
pub(crate) const BAD_IDS: usize = 3;
/// How many targets a cross-entropy has scored: those neither ignored nor out of range.
pub(crate) const SCORED: usize = 4;
pub(crate) const COUNT: usize = 5;
