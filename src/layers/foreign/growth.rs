//! How a size grows with the batch, from its values at a few small batches.
//!
//! A tensor's size is a polynomial in the number of rows, so a few values give it exactly. A peak is the
//! largest of many such sums, and which one is largest changes with the batch. So each moment of a pass
//! is extrapolated on its own, and the peak is taken afterwards.

/// The rows of the first sample. Each later one has a row more. One row is no guide: Candle takes short cuts there.
pub(super) const FIRST_ROWS: usize = 2;
pub(super) const MOST_SAMPLES: usize = 5;
/// Moments that are kept apart. Beyond this, neighbours are bounded together.
const MOST_MOMENTS: usize = 256;
/// How much bookkeeping differs between two runs of one pass, through hash tables and Rayon's queue.
const NOISE: i64 = 4 << 10;
/// Curves of different lengths count as matched if this share of the shortest one's moments are.
const LEAST_MATCHED: f64 = 0.125;

/// Coefficient `k` multiplies `C(rows, k)`. None of those is negative, so the larger of each bounds two polynomials.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Polynomial([i64; MOST_SAMPLES]);

/// The samples, their differences, the differences of those, and so on.
fn differences(samples: &[i64]) -> Vec<Vec<i64>> {
    let next =
        |row: &Vec<i64>| (row.len() > 1).then(|| row.windows(2).map(|pair| pair[1] - pair[0]).collect());
    std::iter::successors(Some(samples.to_vec()), next).collect()
}

impl Polynomial {
    /// From its differences at [`FIRST_ROWS`].
    fn from_differences(leading: impl IntoIterator<Item = i64>) -> Self {
        let mut terms = [0; MOST_SAMPLES];
        terms.iter_mut().zip(leading).for_each(|(term, difference)| *term = difference);
        for _ in 0..FIRST_ROWS {
            for order in (0..MOST_SAMPLES - 1).rev() {
                terms[order] -= terms[order + 1];
            }
        }
        Self(terms)
    }

    /// The polynomial through `samples`, if they confirm one. A lone sample is a constant.
    ///
    /// A curve needs all the samples: in fewer, a little noise can pass for one, and is then multiplied
    /// by a power of the batch.
    pub(super) fn exact(samples: &[i64]) -> Option<Self> {
        let table = differences(samples);
        let is_zero = |order: usize| table.get(order).is_some_and(|row| row.iter().all(|&one| one == 0));
        let confirmed = samples.len() == 1 || is_zero(2) || is_zero(MOST_SAMPLES - 1);
        confirmed.then(|| Self::from_differences(table.iter().map(|row| row[0])))
    }

    /// The exact polynomial, or else one that grows as fast as the samples ever do.
    pub(super) fn through(samples: &[i64]) -> Self {
        Self::exact(samples).unwrap_or_else(|| {
            let table = differences(samples);
            let steepest = |row: &Vec<i64>| row.iter().copied().max().unwrap_or(0).max(0);
            let is_steady = |row: &&Vec<i64>| samples.len() == MOST_SAMPLES && row.iter().all(|&one| one > 0);
            let slope = table.get(1).map_or(0, steepest);
            let curvature = table.iter().skip(2).take_while(is_steady).map(steepest);
            Self::from_differences([samples[0], slope].into_iter().chain(curvature))
        })
    }

    /// For a size with noise in it, which must not be taken for growth and multiplied by the batch.
    pub(super) fn through_noise(samples: &[i64]) -> Self {
        let fitted = Self::through(samples);
        if Self::exact(samples).is_some() || !fitted.is_linear() {
            return fitted;
        }
        let rise = samples[samples.len() - 1] - samples[0];
        let slope = if rise > NOISE { rise / (samples.len() as i64 - 1) } else { 0 };
        Self::from_differences([samples[0] + NOISE, slope + slope / 4])
    }

    pub(super) fn at(&self, rows: usize) -> u64 {
        let mut binomial = 1i128;
        let mut sum = 0i128;
        for (order, &term) in (0..).zip(&self.0) {
            sum = sum.saturating_add(binomial.saturating_mul(term.into()));
            binomial = binomial.saturating_mul(rows as i128 - order) / (order + 1);
        }
        // Sums of such sizes must not overflow.
        sum.clamp(0, 1 << 56) as u64
    }

    pub(super) fn is_linear(&self) -> bool {
        self.0[2..].iter().all(|&term| term <= 0)
    }

    fn bounding(self, other: Self) -> Self {
        Self(std::array::from_fn(|order| self.0[order].max(other.0[order])))
    }

    /// With a quarter more growth.
    fn steeper(self) -> Self {
        Self(std::array::from_fn(|order| {
            self.0[order] + if order > 0 { self.0[order].max(0) / 4 } else { 0 }
        }))
    }
}

/// The highest point of a pass, at any batch.
#[derive(Clone, Debug)]
pub(super) struct Peak {
    moments: Vec<Polynomial>,
    /// Whether another sample would change nothing.
    pub settled: bool,
    /// Whether the samples' moments could be matched. If not, another may overtake the peak that was seen.
    pub matched: bool,
}

/// At most [`MOST_MOMENTS`] that bound `moments`.
fn thinned(moments: &[Polynomial]) -> Vec<Polynomial> {
    let together = moments.len().div_ceil(MOST_MOMENTS).max(1);
    moments.chunks(together).filter_map(|some| some.iter().copied().reduce(Polynomial::bounding)).collect()
}

impl Peak {
    /// From each sample's peak, and its curve of local maxima if they all have one.
    pub(super) fn fit(peaks: &[i64], curves: Option<Vec<&[i64]>>) -> Self {
        let seen = Polynomial::through(peaks);
        let unmatched = Self { moments: vec![seen.steeper()], settled: false, matched: false };
        let Some(curves) = curves else { return unmatched };
        let shortest = curves.iter().map(|curve| curve.len()).min().unwrap_or(0);
        let from_start =
            (0..shortest).map(|moment| curves.iter().map(|curve| curve[moment]).collect::<Vec<_>>());
        if curves.iter().all(|curve| curve.len() == shortest) {
            let settled = from_start.clone().all(|samples| Polynomial::exact(&samples).is_some());
            let moments: Vec<_> = from_start.map(|samples| Polynomial::through(&samples)).collect();
            return Self { moments: thinned(&moments), settled, matched: true };
        }

        // The pass loops over its rows. It still starts and ends alike, where an exact fit shows a true match.
        let from_end =
            (1..=shortest).map(|moment| curves.iter().map(|curve| curve[curve.len() - moment]).collect());
        let exact: Vec<_> =
            from_start.chain(from_end).filter_map(|samples| Polynomial::exact(&samples)).collect();
        if (exact.len() as f64) < LEAST_MATCHED * shortest as f64 {
            return unmatched;
        }
        Self { moments: [thinned(&exact), vec![seen]].concat(), settled: false, matched: true }
    }

    pub(super) fn at(&self, rows: usize) -> u64 {
        self.moments.iter().map(|moment| moment.at(rows)).max().unwrap_or(0)
    }

    pub(super) fn is_linear(&self) -> bool {
        self.moments.iter().all(Polynomial::is_linear)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(count: usize, size: impl Fn(i64) -> i64) -> Vec<i64> {
        (FIRST_ROWS as i64..).take(count).map(size).collect()
    }

    #[test]
    fn a_curve_is_exact_only_once_all_samples_confirm_it() {
        let cubic = |rows: i64| 7 + 100 * rows + 4 * rows * rows * rows;
        assert_eq!(Polynomial::exact(&samples(4, cubic)), None);
        let fitted = Polynomial::exact(&samples(5, cubic)).unwrap();
        for rows in [1, 6, 4096] {
            assert_eq!(fitted.at(rows), cubic(rows as i64) as u64);
        }
        assert!(!fitted.is_linear());
    }

    #[test]
    fn a_size_that_grows_in_steps_is_bounded_without_becoming_quadratic() {
        let doubling = |rows: i64| 1000 * (rows as u64).next_power_of_two() as i64;
        let fitted = Polynomial::through(&samples(5, doubling));
        assert!(fitted.is_linear());
        assert!((2..3000).all(|rows| fitted.at(rows) >= doubling(rows as i64) as u64));
    }

    #[test]
    fn noise_in_bookkeeping_is_not_multiplied_by_the_batch() {
        for noisy in [[900, 2420, 900, 900, 2420], [2420, 900, 900, 2420, 900]] {
            assert!(Polynomial::through_noise(&noisy).at(100_000) < 10_000);
        }
    }

    #[test]
    fn a_pass_that_loops_over_its_rows_is_matched_at_its_ends() {
        let curve = |rows: i64| [vec![1_000_000 + rows], vec![7; rows as usize], vec![500 * rows]].concat();
        let curves: Vec<Vec<i64>> = (2..7).map(curve).collect();
        let peaks: Vec<i64> = curves.iter().map(|curve| curve[0]).collect();
        assert_eq!(Peak::fit(&peaks, Some(curves.iter().map(Vec::as_slice).collect())).at(10_000), 5_000_000);
    }

    #[test]
    fn a_moment_that_is_low_in_a_small_batch_can_be_the_peak_of_a_large_one() {
        let curves: Vec<[i64; 2]> = (2..5).map(|rows| [500 * rows, 1_000_000 + 10 * rows]).collect();
        let peaks: Vec<i64> = curves.iter().map(|curve| curve[1]).collect();
        let peak = Peak::fit(&peaks, Some(curves.iter().map(|curve| &curve[..]).collect()));
        assert!(peak.settled);
        assert_eq!(peak.at(100), 1_001_000);
        assert_eq!(peak.at(10_000), 5_000_000);
    }
}
