//! How far a run has come: its steps, its dynamic loss scale, and the watch for divergence.

use serde::{Deserialize, Serialize};

const FIRST_SCALE: f32 = 65536.0;
const LARGEST_SCALE: f32 = 16_777_216.0;
/// Good steps after which the scale doubles.
const GROWTH_STEPS: u32 = 2000;

/// With the seed, this is all of a run's state that is not a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Skipped ones included. Dropout masks follow from this.
    pub steps: u64,
    /// The learning rate's position, and Adam's.
    pub updates: u64,
    pub scaler: Scaler,
}

/// f16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scaler {
    /// Used only while some block is f16.
    scale: f32,
    good_steps: u32,
    /// Bad steps in a row that a lower scale could not have saved.
    pub strikes: u32,
}

impl Default for Scaler {
    fn default() -> Self {
        Self { scale: FIRST_SCALE, good_steps: 0, strikes: 0 }
    }
}

impl Scaler {
    /// Whether a run could have left it so.
    pub(super) fn is_sound(&self) -> bool {
        (1.0..=LARGEST_SCALE).contains(&self.scale) && self.good_steps < GROWTH_STEPS
    }

    pub(super) fn scale(&self, f16: bool) -> f32 {
        if f16 { self.scale } else { 1.0 }
    }

    pub(super) fn succeeded(&mut self, f16: bool) {
        self.strikes = 0;
        self.good_steps += u32::from(f16);
        if self.good_steps == GROWTH_STEPS {
            self.scale = LARGEST_SCALE.min(2.0 * self.scale);
            self.good_steps = 0;
        }
    }

    pub(super) fn failed(&mut self, f16: bool, loss_is_finite: bool) {
        self.good_steps = 0;
        if loss_is_finite && self.scale(f16) > 1.0 {
            self.scale /= 2.0;
        } else {
            self.strikes = self.strikes.saturating_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_halves_on_overflow_and_doubles_after_2000_good_steps() {
        let mut scaler = Scaler::default();
        scaler.failed(true, true);
        (0..1999).for_each(|_| scaler.succeeded(true));
        assert_eq!((scaler.scale(true), scaler.strikes), (32768.0, 0));
        scaler.succeeded(true);
        assert_eq!((scaler.scale(true), scaler.scale(false)), (65536.0, 1.0));
    }

    #[test]
    fn an_overflow_that_no_scale_cures_counts_against_the_run() {
        let mut scaler = Scaler::default();
        (0..18).for_each(|_| scaler.failed(true, true));
        assert_eq!((scaler.scale(true), scaler.strikes), (1.0, 2));
    }
}
