//! Lays a batch's conversations side by side in as little room as it can find.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Where each sequence lies in a batch of `rows` by `width`.
#[derive(Debug)]
pub(super) struct Packing {
    pub rows: usize,
    pub width: usize,
    /// For each sequence, its row, and the place in that row of its first token.
    pub starts: Vec<[usize; 2]>,
}

impl Packing {
    /// No row is wider than `widest`, which no length is above.
    pub(super) fn of(lengths: &[usize], widest: usize) -> Self {
        /// More rows than this beyond the fewest seldom save anything.
        const TRIES: usize = 16;
        let mut order: Vec<usize> = (0..lengths.len()).collect();
        order.sort_by_key(|&sequence| Reverse(lengths[sequence]));
        let fewest = lengths.iter().sum::<usize>().div_ceil(widest).max(1);
        // Each try has an eighth more rows than the last.
        let counts = std::iter::successors(Some(fewest), |rows| Some(rows + 1 + rows / 8));
        let mut best = Self::in_rows(lengths, &order, lengths.len());
        for rows in counts.take(TRIES).take_while(|&rows| rows < lengths.len()) {
            let packing = Self::in_rows(lengths, &order, rows);
            if packing.width <= widest && packing.rows * packing.width < best.rows * best.width {
                best = packing;
            }
        }
        best
    }

    /// Each sequence, the longest first, goes to the row that is shortest so far.
    fn in_rows(lengths: &[usize], order: &[usize], rows: usize) -> Self {
        let mut shortest: BinaryHeap<_> = (0..rows).map(|row| Reverse([0, row])).collect();
        let mut starts = vec![[0; 2]; lengths.len()];
        let mut width = 1;
        for &sequence in order {
            let Some(Reverse([used, row])) = shortest.pop() else { break };
            starts[sequence] = [row, used];
            width = width.max(used + lengths[sequence]);
            shortest.push(Reverse([used + lengths[sequence], row]));
        }
        Self { rows, width, starts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ckpt_train::random::Key;

    #[test]
    fn sequences_never_overlap_or_leave_their_row_and_little_is_padding() {
        let mut used = 0;
        let mut room = 0;
        for seed in 0..200 {
            // From 32 to 512, with as many in each octave.
            let length = |index| (32.0 * 16_f32.powf(Key::new(seed).uniform(index))) as usize;
            let lengths: Vec<usize> = (0..8).map(length).collect();
            let Packing { rows, width, starts } = Packing::of(&lengths, 512);
            assert!(rows <= 8 && width <= 512);
            let mut is_taken = vec![false; rows * width];
            for ([row, start], length) in starts.into_iter().zip(&lengths) {
                assert!(start + length <= width);
                let places = &mut is_taken[row * width + start..][..*length];
                assert!(places.iter_mut().all(|place| !std::mem::replace(place, true)));
            }
            used += lengths.iter().sum::<usize>();
            room += rows * width;
        }
        assert!(used as f64 > 0.87 * room as f64, "{used} of {room}");
    }
}
