//! The five linear maps, each applied down and then across a rectangle of channel vectors.
//!
//! They evaluate polynomials at 0, ±A, ±B and infinity. These lose several times less to rounding than ±1 and ±2.
//! Down a tile of half the height, they evaluate at 0, ±1 and infinity.

use super::{INPUTS, Method, OUTPUTS};
use crate::backend::cpu::Level;
use crate::backend::cpu::micro::{STRIP, unrolled};
use crate::backend::cpu::pairs::narrow;

const A: f32 = 0.625;
const B: f32 = 1.5;
const A2: f32 = A * A;
const B2: f32 = B * B;
/// The reciprocal of each finite point's distances from the others, multiplied.
const AT_ZERO: f32 = 1.0 / (A2 * B2);
const AT_A: f32 = 1.0 / (2.0 * A2 * (A2 - B2));
const AT_B: f32 = 1.0 / (2.0 * B2 * (B2 - A2));

/// Neighbouring channels, which are transformed together.
pub(super) type Lanes = [f32; STRIP];

/// A rectangle that has been mapped down but not yet across. Clearing one for each would take as long as the map.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Halfway([[Lanes; INPUTS]; INPUTS]);

#[inline(always)]
fn inputs_to_points([d0, d1, d2, d3, d4, d5]: [f32; INPUTS]) -> [f32; INPUTS] {
    let even_a = d4 - B2 * d2;
    let odd_a = A * (d3 - B2 * d1);
    let even_b = d4 - A2 * d2;
    let odd_b = B * (d3 - A2 * d1);
    let at_zero = d4 - (A2 + B2) * d2 + A2 * B2 * d0;
    let at_infinity = d5 - (A2 + B2) * d3 + A2 * B2 * d1;
    [at_zero, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, at_infinity]
}

#[inline(always)]
fn filter_to_points([g0, g1, g2]: [f32; 3]) -> [f32; INPUTS] {
    let even_a = AT_A * (g0 + A2 * g2);
    let odd_a = AT_A * A * g1;
    let even_b = AT_B * (g0 + B2 * g2);
    let odd_b = AT_B * B * g1;
    [AT_ZERO * g0, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g2]
}

/// The transpose of [`filter_to_points`].
#[inline(always)]
fn points_to_filter([m0, m1, m2, m3, m4, m5]: [f32; INPUTS]) -> [f32; 3] {
    let even_a = AT_A * (m1 + m2);
    let even_b = AT_B * (m3 + m4);
    let odd = AT_A * A * (m1 - m2) + AT_B * B * (m3 - m4);
    [AT_ZERO * m0 + even_a + even_b, odd, A2 * even_a + B2 * even_b + m5]
}

#[inline(always)]
fn points_to_outputs([m0, m1, m2, m3, m4, m5]: [f32; INPUTS]) -> [f32; OUTPUTS] {
    let even_a = m1 + m2;
    let odd_a = A * (m1 - m2);
    let even_b = m3 + m4;
    let odd_b = B * (m3 - m4);
    [m0 + even_a + even_b, odd_a + odd_b, A2 * even_a + B2 * even_b, A2 * odd_a + B2 * odd_b + m5]
}

/// The transpose of [`points_to_outputs`].
#[inline(always)]
fn outputs_to_points([y0, y1, y2, y3]: [f32; OUTPUTS]) -> [f32; INPUTS] {
    let even_a = y0 + A2 * y2;
    let odd_a = A * (y1 + A2 * y3);
    let even_b = y0 + B2 * y2;
    let odd_b = B * (y1 + B2 * y3);
    [y0, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, y3]
}

/// The vectors of a rectangle, by row, column and place in row-major order.
pub(super) trait Source: FnMut([usize; 3]) -> Lanes {}
pub(super) trait Target: FnMut([usize; 3], &Lanes) {}

impl<F: FnMut([usize; 3]) -> Lanes> Source for F {}
impl<F: FnMut([usize; 3], &Lanes)> Target for F {}

/// A rectangle whose vectors lie `stride` apart.
#[inline(always)]
pub(super) fn from_strided(values: &[f32], stride: usize) -> impl Source {
    #[inline(always)]
    move |[.., place]: [usize; 3]| *values[place * stride..].first_chunk().expect("it holds a whole vector")
}

#[inline(always)]
pub(super) fn to_strided(values: &mut [f32], stride: usize) -> impl Target {
    #[inline(always)]
    move |[.., place]: [usize; 3], lanes: &Lanes| values[place * stride..][..STRIP].copy_from_slice(lanes)
}

/// The same, with each vector rounded to half as many pairs.
#[inline(always)]
pub(super) fn to_strided_pairs(level: Level, pairs: &mut [f32], stride: usize) -> impl Target {
    #[inline(always)]
    move |[.., place]: [usize; 3], lanes: &Lanes| narrow(level, lanes, &mut pairs[place * stride..])
}

/// Defines a method that maps a whole rectangle: by `map`, but down a tile of half the height by `low`.
macro_rules! in_both_directions {
    ($($map:ident, $low:expr;)*) => {
        impl Method {$(
            #[inline(always)]
            pub(super) fn $map(self, from: impl Source, to: impl Target, halfway: &mut Halfway) {
                match self {
                    Self::Square => rectangle($map, $map, from, to, halfway),
                    Self::Paired => rectangle(#[inline(always)] $low, $map, from, to, halfway),
                }
            }
        )*}
    };
}

in_both_directions! {
    inputs_to_points, |[d0, d1, d2, d3]| [d0 - d2, d1 + d2, d2 - d1, d3 - d1];
    filter_to_points, |[g0, g1, g2]| [g0, 0.5 * (g0 + g2 + g1), 0.5 * (g0 + g2 - g1), g2];
    points_to_filter, |[m0, m1, m2, m3]| [m0 + 0.5 * (m1 + m2), 0.5 * (m1 - m2), 0.5 * (m1 + m2) + m3];
    points_to_outputs, |[m0, m1, m2, m3]| [m0 + m1 + m2, m1 - m2 + m3];
    outputs_to_points, |[y0, y1]| [y0, y0 + y1, y0 - y1, y1];
}

/// Takes `HIGH` rows of `N` vectors to `ROWS` rows of `M`.
#[inline(always)]
fn rectangle<const HIGH: usize, const ROWS: usize, const N: usize, const M: usize>(
    down: impl Fn([f32; HIGH]) -> [f32; ROWS] + Copy,
    across: impl Fn([f32; N]) -> [f32; M] + Copy,
    mut from: impl Source,
    mut to: impl Target,
    Halfway(columns): &mut Halfway,
) {
    // A loop's accesses would have so long a stride that the processor would prefetch from another thread's points.
    unrolled!(column in 0..N, [0 1 2 3 4 5], {
        let mut line = [[0.0; STRIP]; HIGH];
        for (row, lanes) in line.iter_mut().enumerate() {
            *lanes = from([row, column, row * N + column]);
        }
        columns[column][..ROWS].copy_from_slice(&in_lanes(down, &line));
    });
    unrolled!(row in 0..ROWS, [0 1 2 3 4 5], {
        let mut line = [[0.0; STRIP]; N];
        for (lanes, column) in line.iter_mut().zip(&*columns) {
            *lanes = column[row];
        }
        for (column, lanes) in in_lanes(across, &line).iter().enumerate() {
            to([row, column, row * M + column], lanes);
        }
    });
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "this form vectorises")]
fn in_lanes<const N: usize, const M: usize>(
    map: impl Fn([f32; N]) -> [f32; M],
    from: &[Lanes; N],
) -> [Lanes; M] {
    let mut to = [[0.0; STRIP]; M];
    for lane in 0..STRIP {
        let mut values = [0.0; N];
        for index in 0..N {
            values[index] = from[index][lane];
        }
        let mapped = map(values);
        for index in 0..M {
            to[index][lane] = mapped[index];
        }
    }
    to
}
