//! The softmaxes of a tile on the CPU.
//!
//! A tile's scores lie transposed, a key to a row and a query to a lane. So every maximum and sum runs
//! down the rows, and nothing is ever reduced across a register.
#![allow(clippy::needless_range_loop, reason = "a loop over lanes is one vector instruction")]

use std::ops::Range;

use super::pattern::Pattern;
use crate::backend::cpu::math;
use crate::backend::cpu::micro::STRIP;

/// Queries in a tile. A row is then three cache lines, so that rows spread over all the cache's sets.
pub(super) const TILE: usize = 3 * STRIP;
/// Keys that are summed in f32 before their sum moves to f64.
const BLOCK: usize = 32;

pub(super) type Lanes<T> = [T; STRIP];
/// One key's scores.
type Row = [Lanes<f32>; TILE / STRIP];

/// What tells a strip's queries apart. The default sees nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Queries {
    /// The keys within reach.
    pub first: Lanes<u32>,
    pub count: Lanes<u32>,
    /// The id that a key must have.
    pub id: Lanes<u32>,
    pub seed: Lanes<u32>,
}

/// The ids of one example's keys, as [`Pattern::highest_id`] leaves them.
#[derive(Clone, Copy)]
pub(super) struct Ids<'a> {
    pub mask: Option<&'a [u32]>,
    pub highest: u32,
}

impl Ids<'_> {
    #[inline(always)]
    pub(super) fn of(self, key: usize) -> u32 {
        self.mask.map_or(1, |mask| mask[key].min(self.highest))
    }
}

/// One strip of a tile.
pub(super) struct Strip<'a> {
    pub pattern: Pattern,
    pub ids: Ids<'a>,
    /// The keys that the rows of scores stand for.
    pub keys: Range<usize>,
    pub index: usize,
    pub queries: Queries,
}

#[inline(always)]
fn rows(scores: &mut [f32]) -> &mut [Row] {
    scores.as_chunks_mut::<STRIP>().0.as_chunks_mut().0
}

#[inline(always)]
fn add_block(totals: &mut Lanes<f64>, sums: &Lanes<f32>) {
    for lane in 0..STRIP {
        totals[lane] += f64::from(sums[lane]);
    }
}

/// A query that sees no key has a total of zero, and gives zeros.
#[inline(always)]
fn inverses(totals: Lanes<f64>) -> Lanes<f32> {
    totals.map(|total| if total == 0.0 { 0.0 } else { total.recip() as f32 })
}

impl Strip<'_> {
    /// Turns the scores that a query does not see to minus infinity, and gives each query's highest.
    #[inline(always)]
    fn hide(&self, scores: &mut [Row]) -> Lanes<f32> {
        let Queries { first, count, id, .. } = self.queries;
        // A finite start, so that a query that sees nothing sums to zero.
        let mut tops = [f32::MIN; STRIP];
        for (key, row) in self.keys.clone().zip(scores) {
            let key_id = self.ids.of(key);
            let scores = &mut row[self.index];
            for lane in 0..STRIP {
                let seen = ((key as u32).wrapping_sub(first[lane]) < count[lane]) & (id[lane] == key_id);
                let score = if seen { scores[lane] } else { f32::NEG_INFINITY };
                tops[lane] = if score > tops[lane] { score } else { tops[lane] };
                scores[lane] = score;
            }
        }
        tops
    }

    /// Turns one key's scores into weights that are not yet divided by their sum, and adds them to that.
    #[inline(always)]
    fn exponentiate(&self, scores: &mut Lanes<f32>, tops: &Lanes<f32>, sums: &mut Lanes<f32>) {
        for lane in 0..STRIP {
            let exponent = (scores[lane] - tops[lane]) * self.pattern.scale;
            // A denormal weight would slow each product that it enters many times over.
            let weight = if exponent < -46.0 { 0.0 } else { math::exp(exponent) };
            sums[lane] += weight;
            scores[lane] = weight;
        }
    }

    /// Multiplies the dropped ones of a `key`'s weights by `factor`.
    #[inline(always)]
    fn mark_dropped(&self, key: usize, weights: &mut Lanes<f32>, factor: f32) {
        let dropping = self.pattern.dropping;
        if dropping.threshold == 0 {
            return;
        }
        for lane in 0..STRIP {
            weights[lane] *= if dropping.keeps(self.queries.seed[lane], key as u32) { 1.0 } else { factor };
        }
    }

    /// Turns `scores` into weights, but for a factor for each query, which it returns.
    #[inline(always)]
    pub(super) fn forward(&self, scores: &mut [f32]) -> Lanes<f32> {
        let scores = rows(scores);
        let tops = self.hide(scores);
        let mut totals = [0.0; STRIP];
        for (first, block) in self.keys.clone().step_by(BLOCK).zip(scores.chunks_mut(BLOCK)) {
            let mut sums = [0.0; STRIP];
            for (key, row) in (first..).zip(block) {
                self.exponentiate(&mut row[self.index], &tops, &mut sums);
                self.mark_dropped(key, &mut row[self.index], 0.0);
            }
            add_block(&mut totals, &sums);
        }
        inverses(totals).map(|inverse| inverse * self.pattern.dropping.gain)
    }

    /// As [`Self::forward`], and turns `gradients` from the whole weights' into the scores'.
    #[inline(always)]
    pub(super) fn backward(&self, scores: &mut [f32], gradients: &mut [f32]) -> Lanes<f32> {
        let scores = rows(scores);
        let gradients = rows(gradients);
        let tops = self.hide(scores);
        let mut totals = [0.0; STRIP];
        let mut products = [0.0; STRIP];
        let blocks = scores.chunks_mut(BLOCK).zip(gradients.chunks(BLOCK));
        for (first, (block, gradients)) in self.keys.clone().step_by(BLOCK).zip(blocks) {
            let mut sums = [0.0; STRIP];
            let mut dots = [0.0; STRIP];
            for (key, (row, gradients)) in (first..).zip(block.iter_mut().zip(gradients)) {
                let weights = &mut row[self.index];
                self.exponentiate(weights, &tops, &mut sums);
                // The next pass still needs a dropped weight, so only its sign tells.
                self.mark_dropped(key, weights, -1.0);
                for lane in 0..STRIP {
                    dots[lane] += math::relu(weights[lane]) * gradients[self.index][lane];
                }
            }
            add_block(&mut totals, &sums);
            add_block(&mut products, &dots);
        }

        let inverses = inverses(totals);
        let factors = inverses.map(|inverse| inverse * self.pattern.dropping.gain);
        let means: Lanes<f32> = std::array::from_fn(|lane| products[lane] as f32 * inverses[lane]);
        for (row, gradients) in scores.iter_mut().zip(gradients) {
            let weights = &mut row[self.index];
            let gradients = &mut gradients[self.index];
            for lane in 0..STRIP {
                let kept = math::relu(weights[lane]);
                let centred = kept * gradients[lane] - weights[lane].abs() * means[lane];
                gradients[lane] = centred * (factors[lane] * self.pattern.scale);
                weights[lane] = kept;
            }
        }
        factors
    }
}
