//! Products of a few rows with a matrix that is read as it lies, since packing it would take longer than using it.
//!
//! Each result is a dot product along two stored rows, summed in vector lanes. Its bits follow from those two rows
//! and the instructions alone, so no row's result depends on which others are multiplied with it.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::float32x4_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::iter::repeat;
use std::ops::Range;

use super::level::{Isa, Level};
use super::simd::vector::Vector;
use super::simd::{Held, MOST_LANES, Register, prefetch_line};

/// Rows of the matrix that one pass of the kernel covers.
pub(crate) const GROUP: usize = 4;

/// What the kernel needs of a register, under a [`Vector`]'s contract.
trait Totals: Register {
    /// The sum of each register's lanes, all in the same order.
    unsafe fn totals(sums: [Self; GROUP]) -> [f32; GROUP];
}

/// For a register of four lanes, in code that the compiler vectorises.
macro_rules! plain_totals {
    ($type:ty) => {
        // SAFETY: the trait's contract.
        impl Totals for $type {
            #[inline(always)]
            unsafe fn totals(sums: [Self; GROUP]) -> [f32; GROUP] {
                sums.map(|sum| {
                    let mut lanes = [0.0; 4];
                    unsafe { sum.store(lanes.as_mut_ptr()) };
                    (lanes[0] + lanes[2]) + (lanes[1] + lanes[3])
                })
            }
        }
    };
}

plain_totals!([f32; 4]);
#[cfg(target_arch = "aarch64")]
plain_totals!(float32x4_t);

// SAFETY: the trait's contract.
#[cfg(target_arch = "x86_64")]
impl Totals for __m256 {
    #[inline(always)]
    unsafe fn totals([a, b, c, d]: [Self; GROUP]) -> [f32; GROUP] {
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            add_halves(_mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd)))
        }
    }
}

// SAFETY: the trait's contract.
#[cfg(target_arch = "x86_64")]
impl Totals for __m512 {
    #[inline(always)]
    unsafe fn totals([a, b, c, d]: [Self; GROUP]) -> [f32; GROUP] {
        unsafe {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            add_halves(_mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all)))
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
fn add_halves(both: __m256) -> [f32; GROUP] {
    let sum = _mm_add_ps(_mm256_castps256_ps128(both), _mm256_extractf128_ps::<1>(both));
    // SAFETY: both types are four f32.
    unsafe { std::mem::transmute(sum) }
}

/// The arguments of [`dots`], once checked.
#[derive(Clone, Copy)]
struct Product<W> {
    x: *const f32,
    x_stride: usize,
    rows: usize,
    matrix: *const W,
    columns: usize,
    depth: usize,
    out: *mut f32,
    out_stride: usize,
}

/// Memory that is asked for at an even pace while the sums run.
struct Prefetch {
    address: usize,
    pace: usize,
}

/// A loop over a tile's rows that is always unrolled. One that was not would keep the sums on the stack.
macro_rules! each_row {
    ($row:ident < $rows:ident, $body:block) => {
        each_row!($row < $rows, $body, 0 1 2 3 4 5)
    };
    ($row:ident < $rows:ident, $body:block, $($index:literal)*) => {{$(
        let $row: usize = $index;
        if $row < $rows $body
    )*}};
}

/// Adds the products of a vector of each of `x` with one of each of `w`, which lie this far along.
///
/// # Safety
/// The processor must have `V`, and each of those vectors must exist.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn step<V: Totals, W: Held, const M: usize>(
    sums: &mut [[V; GROUP]; M],
    (x, along_x): (&[*const f32; M], usize),
    (w, along_w): (&[*const W; GROUP], usize),
) {
    // SAFETY: the caller's contract.
    unsafe {
        let mut own = [V::splat(0.0); M];
        for i in 0..M {
            own[i] = V::load(x[i].add(along_x));
        }
        for j in 0..GROUP {
            let weights = V::widen(w[j].add(along_w));
            each_row!(i < M, { sums[i][j] = sums[i][j].add_product(own[i], weights) });
        }
    }
}

/// Rows `first..first + M` of the product.
///
/// # Safety
/// As for [`all_rows`], which has those rows. The depth is at least a vector.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Totals, W: Held, const M: usize>(p: Product<W>, first: usize, ahead: &mut Prefetch) {
    let rest = p.depth % V::LANES;
    let whole = p.depth - rest;
    // SAFETY: `dots` checked that all three operands reach this far, and chose `V` by the level.
    unsafe {
        // Plain loops, since a call that is not inlined would put the sums on the stack.
        let mut x = [p.x; M];
        // The matrix's last vector overlaps the one before, and meets zeros where it does.
        let mut ends = [[0.0; MOST_LANES]; M];
        let mut padded = [p.x; M];
        for i in 0..M {
            x[i] = p.x.add((first + i) * p.x_stride);
            if rest > 0 {
                x[i].add(whole).copy_to_nonoverlapping(ends[i].as_mut_ptr().add(V::LANES - rest), rest);
            }
            padded[i] = ends[i].as_ptr();
        }
        for group in 0..p.columns.div_ceil(GROUP) {
            let column = group * GROUP;
            let mut w = [p.matrix; GROUP];
            for j in 0..GROUP {
                // A short last group repeats the last row.
                w[j] = p.matrix.add((column + j).min(p.columns - 1) * p.depth);
            }
            let mut sums = [[V::splat(0.0); GROUP]; M];
            for vector in 0..whole / V::LANES {
                let k = vector * V::LANES;
                for _ in 0..lines_a_step::<V, W>() {
                    prefetch_line(ahead.address);
                    ahead.address = ahead.address.wrapping_add(ahead.pace);
                }
                step(&mut sums, (&x, k), (&w, k));
            }
            if rest > 0 {
                step(&mut sums, (&padded, 0), (&w, p.depth - V::LANES));
            }
            each_row!(i < M, {
                p.out
                    .add((first + i) * p.out_stride + column)
                    .cast::<[f32; GROUP]>()
                    .write(V::totals(sums[i]));
            });
        }
    }
}

/// As many as one step of [`tile`] reads of the matrix.
const fn lines_a_step<V: Totals, W>() -> usize {
    (GROUP * V::LANES * size_of::<W>()).div_ceil(super::simd::LINE)
}

/// In even tiles of at most `MOST` rows, which is as many as the registers hold.
///
/// # Safety
/// The processor must have `V`, and `p` must be good for its sizes, with a depth of at least a vector.
#[inline(always)]
unsafe fn all_rows<V: Totals, W: Held, const MOST: usize>(p: Product<W>, next: Range<usize>) {
    let tiles = p.rows.div_ceil(MOST);
    let lines = tiles * p.columns.div_ceil(GROUP) * (p.depth / V::LANES) * lines_a_step::<V, W>();
    let ahead = &mut Prefetch { address: next.start, pace: next.len().div_ceil(lines) };
    let mut first = 0;
    for left in (1..=tiles).rev() {
        let count = (p.rows - first).div_ceil(left);
        // SAFETY: the caller's contract, and the tiles add up to the rows.
        unsafe {
            match count {
                6 if MOST >= 6 => tile::<V, W, 6>(p, first, ahead),
                5 if MOST >= 5 => tile::<V, W, 5>(p, first, ahead),
                4 if MOST >= 4 => tile::<V, W, 4>(p, first, ahead),
                3 if MOST >= 3 => tile::<V, W, 3>(p, first, ahead),
                2 => tile::<V, W, 2>(p, first, ahead),
                _ => tile::<V, W, 1>(p, first, ahead),
            }
        }
        first += count;
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn avx2<W: Held>(p: Product<W>, next: Range<usize>) {
    // SAFETY: the caller's checks are `all_rows`'s.
    unsafe { all_rows::<__m256, W, 3>(p, next) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")]
unsafe fn avx512<W: Held>(p: Product<W>, next: Range<usize>) {
    // SAFETY: the caller's checks are `all_rows`'s.
    unsafe { all_rows::<__m512, W, 6>(p, next) }
}

/// `out = x matrixᵀ`, for `rows` of `x` and a `matrix` whose rows of `depth` lie end to end.
///
/// `x` and `out` are row-major, each with its stride. A row of `out` may be overwritten up to a whole [`GROUP`] of
/// columns. The addresses of `next` are prefetched meanwhile, and need not exist.
#[inline(never)]
pub(crate) fn dots<W: Held>(
    level: Level,
    (x, x_stride): (&[f32], usize),
    [rows, depth]: [usize; 2],
    matrix: &[W],
    (out, out_stride): (&mut [f32], usize),
    next: Range<usize>,
) {
    let columns = matrix.len() / depth;
    // Saturating, so that no stride can wrap its way past a check.
    let reach = |stride: usize, len: usize| (rows - 1).saturating_mul(stride).saturating_add(len);
    assert!(rows > 0 && columns > 0 && reach(x_stride, depth) <= x.len());
    assert!(reach(out_stride, columns.next_multiple_of(GROUP)) <= out.len());
    if depth < MOST_LANES {
        for (row, (column, stored)) in
            (0..rows).flat_map(|row| repeat(row).zip(matrix.chunks_exact(depth).enumerate()))
        {
            let terms = x[row * x_stride..].iter().zip(stored).map(|(x, stored)| x * stored.widen());
            out[row * out_stride + column] = terms.sum();
        }
        return;
    }
    let (x, matrix, out) = (x.as_ptr(), matrix.as_ptr(), out.as_mut_ptr());
    let p = Product { x, x_stride, rows, matrix, columns, depth, out, out_stride };
    // SAFETY: the assertions cover every access, and the instructions are the level's.
    unsafe {
        match level.isa() {
            Isa::Baseline => all_rows::<[f32; 4], W, 2>(p, next),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2(p, next),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => avx512(p, next),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => all_rows::<float32x4_t, W, 6>(p, next),
        }
    }
}

/// The addresses of `values`.
pub(crate) fn addresses<T>(values: &[T]) -> Range<usize> {
    let range = values.as_ptr_range();
    range.start.addr()..range.end.addr()
}
