//! Branch-free arithmetic that vectorises when it is inlined into a loop.

const LANES: usize = 16;
/// The longest row that is summed in f32 lanes alone. It covers the largest vocabularies.
const SHORT_ROW: usize = 1 << 19;

/// For `x` in about ±87: `2^n` and `e^r - 1`, where `x = n ln 2 + r` and `|r| <= ln 2 / 2`.
#[inline(always)]
fn reduce(x: f32) -> (f32, f32) {
    // Adding this rounds to an integer, which then stands in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough that its product with n is exact.
    const LN2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = x - n * LN2[0] - n * LN2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    (power, r + r * r * (0.5 + r * (1.0 / 6.0 + r * tail)))
}

/// Flushes to zero below `e^-87` and saturates above `e^87`.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    let (power, fraction) = reduce(x.clamp(-87.0, 87.0));
    if x < -87.0 { 0.0 } else { power + power * fraction }
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let (power, fraction) = reduce(2.0 * x.clamp(-10.0, 10.0));
    let less_one = power * fraction + (power - 1.0);
    less_one / (less_one + 2.0)
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Passes a NaN on.
#[inline(always)]
pub(crate) fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

#[inline(always)]
pub(crate) fn add(to: &mut [f32], values: &[f32]) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to += value);
}

#[inline(always)]
pub(crate) fn multiply(to: &mut [f32], values: &[f32]) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to *= value);
}

#[inline(always)]
pub(crate) fn add_scaled(to: &mut [f32], factor: f32, values: &[f32]) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to += factor * value);
}

/// Folds in independent lanes, since a compiler may not reorder a float sum.
#[inline(always)]
fn fold_lanes(a: &[f32], b: &[f32], start: f32, step: impl Fn(f32, f32, f32) -> f32) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], a[lane], b[lane]);
        }
    }
    let mut lanes = std::hint::black_box(lanes);
    for ((lane, &a), &b) in lanes.iter_mut().zip(a_rest).zip(b_rest) {
        *lane = step(*lane, a, b);
    }
    lanes
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    if a.len() > SHORT_ROW {
        return long_dot(a, b);
    }
    fold_lanes(a, b, 0.0, |sum, a, b| sum + a * b).iter().sum()
}

#[inline(always)]
pub(crate) fn sum(values: &[f32]) -> f32 {
    if values.len() > SHORT_ROW {
        return long_sum(values);
    }
    fold_lanes(values, values, 0.0, |sum, value, _| sum + value).iter().sum()
}

#[cold]
fn long_dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>() as f32
}

#[cold]
fn long_sum(values: &[f32]) -> f32 {
    values.iter().copied().map(f64::from).sum::<f64>() as f32
}

/// Ignores a NaN.
#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    let larger = |top, value, _| if value > top { value } else { top };
    fold_lanes(values, values, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_tanh_are_within_a_few_units_in_the_last_place() {
        for x in (-8600..8600).map(|i| i as f32 / 100.0 + 0.003).chain([1e-6, -1e-12]) {
            let wide = f64::from(x);
            let close = |got: f32, exact: f64| (f64::from(got) / exact - 1.0).abs() < 4e-7;
            assert!(close(exp(x), wide.exp()) && close(tanh(x), wide.tanh()), "at {x}");
        }
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
        assert_eq!((exp(f32::NEG_INFINITY), tanh(f32::INFINITY), sigmoid(1e30)), (0.0, 1.0, 1.0));
    }
}
