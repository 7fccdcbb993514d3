//! The five linear maps, each applied down and then across a rectangle of channel vectors.
//!
//! They evaluate polynomials at 0, ±A, ±B and infinity. These lose several times less to rounding than ±1 and ±2.
//! Down a tile of half the height, they evaluate at 0, ±1 and infinity.

use super::{INPUTS, Method, OUTPUTS};
use crate::backend::cpu::micro::unrolled;
use crate::backend::cpu::{Lanes, Register};

const A: f32 = 0.625;
const B: f32 = 1.5;
const A2: f32 = A * A;
const B2: f32 = B * B;
/// The reciprocal of each finite point's distances from the others, multiplied.
const AT_ZERO: f32 = 1.0 / (A2 * B2);
const AT_A: f32 = 1.0 / (2.0 * A2 * (A2 - B2));
const AT_B: f32 = 1.0 / (2.0 * B2 * (B2 - A2));

#[inline(always)]
fn inputs_to_points<V: Register>([d0, d1, d2, d3, d4, d5]: [Lanes<V>; INPUTS]) -> [Lanes<V>; INPUTS] {
    let (even_a, odd_a) = (d4.plus(-B2, d2), d3.plus(-B2, d1));
    let (even_b, odd_b) = (d4.plus(-A2, d2), d3.plus(-A2, d1));
    [
        even_a.plus(-A2, d2.plus(-B2, d0)),
        even_a.plus(A, odd_a),
        even_a.plus(-A, odd_a),
        even_b.plus(B, odd_b),
        even_b.plus(-B, odd_b),
        d5.plus(-B2, d3).plus(-A2, odd_a),
    ]
}

#[inline(always)]
fn filter_to_points<V: Register>([g0, g1, g2]: [Lanes<V>; 3]) -> [Lanes<V>; INPUTS] {
    let even_a = g0.plus(A2, g2).times(AT_A);
    let even_b = g0.plus(B2, g2).times(AT_B);
    [
        g0.times(AT_ZERO),
        even_a.plus(AT_A * A, g1),
        even_a.plus(-AT_A * A, g1),
        even_b.plus(AT_B * B, g1),
        even_b.plus(-AT_B * B, g1),
        g2,
    ]
}

/// The transpose of [`filter_to_points`].
#[inline(always)]
fn points_to_filter<V: Register>([m0, m1, m2, m3, m4, m5]: [Lanes<V>; INPUTS]) -> [Lanes<V>; 3] {
    let even_a = (m1 + m2).times(AT_A);
    let even_b = (m3 + m4).times(AT_B);
    let odd = (m1 - m2).times(AT_A * A).plus(AT_B * B, m3 - m4);
    [(even_a + even_b).plus(AT_ZERO, m0), odd, m5.plus(A2, even_a).plus(B2, even_b)]
}

#[inline(always)]
fn points_to_outputs<V: Register>([m0, m1, m2, m3, m4, m5]: [Lanes<V>; INPUTS]) -> [Lanes<V>; OUTPUTS] {
    let (even_a, odd_a) = (m1 + m2, m1 - m2);
    let (even_b, odd_b) = (m3 + m4, m3 - m4);
    [
        m0 + even_a + even_b,
        odd_a.times(A).plus(B, odd_b),
        even_a.times(A2).plus(B2, even_b),
        m5.plus(A2 * A, odd_a).plus(B2 * B, odd_b),
    ]
}

/// The transpose of [`points_to_outputs`].
#[inline(always)]
fn outputs_to_points<V: Register>([y0, y1, y2, y3]: [Lanes<V>; OUTPUTS]) -> [Lanes<V>; INPUTS] {
    let (even_a, odd_a) = (y0.plus(A2, y2), y1.plus(A2, y3));
    let (even_b, odd_b) = (y0.plus(B2, y2), y1.plus(B2, y3));
    [y0, even_a.plus(A, odd_a), even_a.plus(-A, odd_a), even_b.plus(B, odd_b), even_b.plus(-B, odd_b), y3]
}

/// Maps a rectangle whose vectors come `from` a row and a column, and go `to` one.
pub(super) trait Map {
    fn apply<V: Register>(
        method: Method,
        from: impl Fn(usize, usize) -> Lanes<V>,
        to: impl FnMut(usize, usize, Lanes<V>),
    );
}

/// Defines each [`Map`]: by `map`, but down a tile of half the height by `low`.
macro_rules! maps {
    ($($name:ident: $map:ident, $low:expr;)*) => {$(
        pub(super) struct $name;

        impl Map for $name {
            #[inline(always)]
            #[allow(clippy::redundant_closure, reason = "only a closure can be told to inline")]
            fn apply<V: Register>(
                method: Method,
                from: impl Fn(usize, usize) -> Lanes<V>,
                to: impl FnMut(usize, usize, Lanes<V>),
            ) {
                let map = std::convert::identity(#[inline(always)] |line| $map::<V>(line));
                match method {
                    Method::Square => rectangle(map, map, from, to),
                    Method::Paired => rectangle(#[inline(always)] $low, map, from, to),
                }
            }
        }
    )*};
}

maps! {
    FromInputs: inputs_to_points, |[d0, d1, d2, d3]| [d0 - d2, d1 + d2, d2 - d1, d3 - d1];
    FromFilter: filter_to_points, |[g0, g1, g2]| [g0, (g0 + g2 + g1).times(0.5), (g0 + g2 - g1).times(0.5), g2];
    FromOutputs: outputs_to_points, |[y0, y1]| [y0, y0 + y1, y0 - y1, y1];
    ToFilter: points_to_filter, |[m0, m1, m2, m3]| [m0.plus(0.5, m1 + m2), (m1 - m2).times(0.5), m3.plus(0.5, m1 + m2)];
    ToOutputs: points_to_outputs, |[m0, m1, m2, m3]| [m0 + m1 + m2, m1 - m2 + m3];
}

/// Takes `HIGH` rows of `N` vectors to `ROWS` rows of `M`.
#[inline(always)]
fn rectangle<V: Register, const HIGH: usize, const ROWS: usize, const N: usize, const M: usize>(
    down: impl Fn([Lanes<V>; HIGH]) -> [Lanes<V>; ROWS],
    across: impl Fn([Lanes<V>; N]) -> [Lanes<V>; M],
    from: impl Fn(usize, usize) -> Lanes<V>,
    mut to: impl FnMut(usize, usize, Lanes<V>),
) {
    let any = from(0, 0);
    let mut halfway = [[any; N]; ROWS];
    // A loop's accesses would have so long a stride that the processor would prefetch from another thread's points.
    unrolled!(column in 0..N, [0 1 2 3 4 5], {
        let mut line = [any; HIGH];
        unrolled!(row in 0..HIGH, [0 1 2 3 4 5], { line[row] = from(row, column) });
        let line = down(line);
        unrolled!(row in 0..ROWS, [0 1 2 3 4 5], { halfway[row][column] = line[row] });
    });
    unrolled!(row in 0..ROWS, [0 1 2 3 4 5], {
        let line = across(halfway[row]);
        unrolled!(column in 0..M, [0 1 2 3 4 5], { to(row, column, line[column]) });
    });
}
