//! Sums over rows, which move to f64 where f32 would lose their precision.

use super::math;
use super::view::{ArrayView, CHUNK};

/// The most rows that are summed in f32, which is faster. Its error can grow by 1e-8 of the sum with each.
pub(crate) const SHORT_SUM: usize = 8192;

#[inline(always)]
pub(crate) fn add_wide(sums: &mut [f64], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value));
}

/// The sums of the `len` elements from each of `starts`, taken in f64 if `wide`, else in f32.
#[inline(always)]
pub(crate) fn sum_rows(
    x: ArrayView,
    starts: impl Iterator<Item = usize>,
    len: usize,
    wide: bool,
) -> [f64; CHUNK] {
    let mut buffer = [0.0; CHUNK];
    if wide {
        let mut sums = [0.0; CHUNK];
        for start in starts {
            add_wide(&mut sums, x.read(start, &mut buffer[..len]));
        }
        return sums;
    }
    let mut sums = [0.0; CHUNK];
    for start in starts {
        math::add(&mut sums, x.read(start, &mut buffer[..len]));
    }
    sums.map(f64::from)
}
