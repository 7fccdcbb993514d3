//! A run's losses, in memory that does not grow with its length.

use ckpt_train::trace::{Merge, Thinned};
use serde::Serialize;

const MOST_POINTS: usize = 600;

/// The mean loss of `count` steps, of which `step` is the last.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Point {
    step: u64,
    loss: f64,
    count: u64,
}

impl Merge for Point {
    fn merge(self, next: Self) -> Self {
        let count = self.count + next.count;
        Self { count, loss: self.loss + (next.loss - self.loss) * next.count as f64 / count as f64, ..next }
    }
}

#[derive(Default)]
pub(crate) struct Curves {
    pub(super) training: Thinned<Point, MOST_POINTS>,
    pub(super) validation: Thinned<Point, MOST_POINTS>,
}

impl Curves {
    /// Losses that are absent or not finite are left out.
    pub(crate) fn add(&mut self, step: u64, training: Option<f64>, validation: Option<f64>) {
        for (curve, loss) in [(&mut self.training, training), (&mut self.validation, validation)] {
            if let Some(loss) = loss.filter(|loss| loss.is_finite()) {
                curve.push(Point { step, loss, count: 1 });
            }
        }
    }
}
