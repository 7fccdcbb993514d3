//! How rows are dealt out.

use std::ops::Range;

/// One process's place among them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// From 0.
    pub rank: usize,
    /// How many there are.
    pub count: usize,
}

impl Share {
    /// Its run of `total` rows. Runs follow each other by rank, and the first ones take any extra row.
    pub fn of(self, total: usize) -> Range<usize> {
        let start = |rank: usize| rank * (total / self.count) + rank.min(total % self.count);
        start(self.rank)..start(self.rank + 1)
    }

    /// Every process's, by rank.
    pub(crate) fn all(self) -> impl Iterator<Item = Self> {
        (0..self.count).map(move |rank| Self { rank, ..self })
    }
}
