//! The innermost loop of every product: a few rows times one panel, summed in registers.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::float32x4_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m512};

use super::ahead::Ahead;
use super::amx::product as amx;
use super::level::{Dots, Isa, Level};
pub(crate) use super::operand::{LeftBlock, Pass};
use super::simd::vector::{Plain, Vector};

/// Rows that one pass of the kernel covers.
const ROWS: usize = 6;

/// [`multiply_rows`] takes columns in whole strips of this many.
pub(crate) const STRIP: usize = 16;

/// Added to a stride, so that the rows of a buffer do not all fall in one cache set.
pub(crate) const SKEW: usize = 16;

/// Steps along the depth between two rounds of prefetches.
const STRETCH: usize = 32;

/// The rows that a product is best cut in multiples of.
pub(super) fn row_group(level: Level, is_paired: bool) -> usize {
    if is_paired && level.has_amx() { amx::BLOCK } else { ROWS }
}

/// Columns in a panel of the right operand.
pub(crate) fn panel_width(level: Level) -> usize {
    match level.isa() {
        Isa::Baseline => 8,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => 16,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => 64,
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => 16,
    }
}

/// How many of a panel's columns are computed when `left` remain: whole strips, so that a narrow product,
/// such as an adapter's, does not pay for a whole panel.
pub(crate) fn live_columns(level: Level, left: usize) -> usize {
    panel_width(level).min(left.next_multiple_of(STRIP))
}

/// The arguments of [`multiply_panel`], once checked.
#[derive(Clone, Copy)]
struct Product {
    a: *const f32,
    row_stride: usize,
    depth_stride: usize,
    panel: *const f32,
    panel_stride: usize,
    depth: usize,
    runs: usize,
    run_stride: usize,
    c: *mut f32,
    c_stride: usize,
    accumulate: bool,
}

/// `offset`, hidden from the compiler, which would otherwise turn it into one addition for each row.
/// Those cost up to a tenth where a core's other thread is busy.
#[inline(always)]
fn opaque(offset: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    let mut offset = offset;
    // SAFETY: it holds no instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) offset, options(pure, nomem, nostack, preserves_flags));
    }
    offset
}

/// A `for` loop that is written out. A build with checks would not unroll one, and its values would stay in memory.
macro_rules! unrolled {
    ($index:ident in 0..$count:ident, [$($each:literal)*], $body:block) => {{
        const { assert!($count <= [$($each),*].len()) };
        $(if const { $each < $count } {
            let $index: usize = const { $each % $count };
            $body
        })*
    }};
}
pub(crate) use unrolled;

/// # Safety
/// The processor must have `V`, and `c` must be good for one.
#[inline(always)]
unsafe fn finish<V: Vector>(p: Product, sum: V, c: *mut f32) {
    // SAFETY: the caller's contract.
    unsafe { if p.accumulate { sum.add_product(V::load(c), V::splat(1.0)) } else { sum }.store(c) };
}

/// Rows `first..first + M` of the product, for a panel of `N` vectors.
///
/// # Safety
/// As for [`all_rows`], with `first + M` rows.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn rows<V: Vector, const M: usize, const N: usize, const PAIRED: bool>(
    p: Product,
    first: usize,
    ahead: &mut Ahead,
) {
    // SAFETY: `multiply_panel` checked that all three operands reach this far, and chose `V` by the level.
    unsafe {
        let mut panel = p.panel;
        let c = p.c.add(first * p.c_stride);
        let mut sums = [[V::splat(0.0); N]; M];
        for run in 0..p.runs {
            let a: [_; M] = std::array::from_fn(|i| p.a.add((first + i) * p.row_stride + run * p.run_stride));
            let mut offset = 0usize;
            let mut left = p.depth;
            while left > 0 {
                ahead.step();
                for _ in 0..left.min(STRETCH) {
                    let mut b = [V::splat(0.0); N];
                    for j in 0..N {
                        b[j] = V::load(panel.add(j * V::LANES));
                    }
                    for i in 0..M {
                        let a = V::splat(*a[i].add(offset));
                        for j in 0..N {
                            let sum = sums[i][j];
                            sums[i][j] =
                                if PAIRED { sum.add_pairs(a, b[j]) } else { sum.add_product(a, b[j]) };
                        }
                    }
                    offset = opaque(offset.wrapping_add(p.depth_stride));
                    panel = panel.wrapping_add(p.panel_stride);
                }
                left = left.saturating_sub(STRETCH);
            }
        }
        // The plain kernel is a tenth slower for being written out.
        if V::LANES == 4 {
            for i in 0..M {
                for j in 0..N {
                    finish(p, sums[i][j], c.add(i * p.c_stride + j * V::LANES));
                }
            }
            return;
        }
        unrolled!(i in 0..M, [0 1 2 3 4 5 6 7 8 9 10 11], {
            unrolled!(j in 0..N, [0 1 2 3], { finish(p, sums[i][j], c.add(i * p.c_stride + j * V::LANES)) })
        });
    }
}

/// # Safety
/// The processor must have `V`, `N` vectors must make a panel, and `p` must be good for `count` rows.
#[inline(always)]
unsafe fn all_rows<V: Vector, const N: usize, const PAIRED: bool>(
    p: Product,
    count: usize,
    ahead: &mut Ahead,
) {
    let whole = count / ROWS * ROWS;
    // SAFETY: each call stays within `count` rows.
    unsafe {
        // One vector's sums of so few rows would wait on each other.
        let doubled = if N == 1 { count / (2 * ROWS) * (2 * ROWS) } else { 0 };
        for first in (0..doubled).step_by(2 * ROWS) {
            rows::<V, { 2 * ROWS }, N, PAIRED>(p, first, ahead);
        }
        for first in (doubled..whole).step_by(ROWS) {
            rows::<V, ROWS, N, PAIRED>(p, first, ahead);
        }
        match count - whole {
            1 => rows::<V, 1, N, PAIRED>(p, whole, ahead),
            2 => rows::<V, 2, N, PAIRED>(p, whole, ahead),
            3 => rows::<V, 3, N, PAIRED>(p, whole, ahead),
            4 => rows::<V, 4, N, PAIRED>(p, whole, ahead),
            5 => rows::<V, 5, N, PAIRED>(p, whole, ahead),
            _ => {}
        }
    }
}

/// `c = a b`, or `c += a b`, for operands that are in the cache.
///
/// `b` and `c` are row-major, each with its stride. `columns` is a multiple of [`STRIP`].
pub(crate) fn multiply_rows(
    level: Level,
    a: LeftBlock,
    [rows, columns, depth]: [usize; 3],
    (b, b_stride): (&[f32], usize),
    (c, c_stride): (&mut [f32], usize),
    pass: Pass,
) {
    if pass.is_paired && level.has_amx() {
        return amx::multiply_rows(level, a, [rows, columns, depth], (b, b_stride), (c, c_stride), pass);
    }
    let width = panel_width(level);
    let steps = columns.div_ceil(width) * rows.div_ceil(ROWS) * pass.runs * depth.div_ceil(STRETCH);
    let ahead = &mut Ahead::new(pass.ahead, steps);
    for first in (0..columns).step_by(width) {
        let sizes = [rows, width.min(columns - first), depth];
        multiply_panel(level, a, sizes, (&b[first..], b_stride), (&mut c[first..], c_stride), pass, ahead);
    }
}

/// `width` is the level's panel, or fewer whole strips.
#[inline(never)]
fn multiply_panel(
    level: Level,
    a: LeftBlock,
    [count, width, depth]: [usize; 3],
    (panel, panel_stride): (&[f32], usize),
    (c, c_stride): (&mut [f32], usize),
    Pass { accumulate, is_paired, runs, run_stride, .. }: Pass,
    ahead: &mut Ahead,
) {
    let LeftBlock { values, row_stride, depth_stride } = a;
    let whole = panel_width(level);
    assert!(count > 0 && depth > 0 && runs > 0);
    assert!(!is_paired || level.dots() != Dots::Widened);
    assert!(width == whole || ((1..whole).contains(&width) && width.is_multiple_of(STRIP)));
    // Saturating, so that no stride can wrap its way past a check.
    let reach = |steps: usize, stride: usize| (steps - 1).saturating_mul(stride);
    let last_run = reach(count, row_stride).saturating_add(reach(runs, run_stride));
    assert!(last_run.saturating_add(reach(depth, depth_stride)) < values.len());
    assert!(reach(depth.saturating_mul(runs), panel_stride).saturating_add(width) <= panel.len());
    assert!(reach(count, c_stride).saturating_add(width) <= c.len());
    let a = values.as_ptr();
    let panel = panel.as_ptr();
    let c = c.as_mut_ptr();
    let p = Product {
        a,
        row_stride,
        depth_stride,
        panel,
        panel_stride,
        depth,
        runs,
        run_stride,
        c,
        c_stride,
        accumulate,
    };
    // SAFETY: the assertions cover every access, and the instructions are the level's.
    unsafe {
        match (level.isa(), is_paired) {
            (Isa::Baseline, false) => all_rows::<Plain, 2, false>(p, count, ahead),
            (Isa::Baseline, true) => all_rows::<Plain, 2, true>(p, count, ahead),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx2, false) => avx2::<false>(p, count, ahead),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx2, true) => avx2::<true>(p, count, ahead),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512, false) => {
                [avx512::<1>, avx512::<2>, avx512::<3>, avx512::<4>][width / STRIP - 1](p, count, ahead)
            }
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512, true) => [avx512_bf16::<1>, avx512_bf16::<2>, avx512_bf16::<3>, avx512_bf16::<4>]
                [width / STRIP - 1](p, count, ahead),
            #[cfg(target_arch = "aarch64")]
            (Isa::Neon, false) => all_rows::<float32x4_t, 4, false>(p, count, ahead),
            #[cfg(target_arch = "aarch64")]
            (Isa::Neon, true) => neon_bf16(p, count, ahead),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
unsafe fn avx2<const PAIRED: bool>(p: Product, count: usize, ahead: &mut Ahead) {
    // SAFETY: the caller's checks are `all_rows`'s.
    unsafe { all_rows::<__m256, 2, PAIRED>(p, count, ahead) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn avx512<const N: usize>(p: Product, count: usize, ahead: &mut Ahead) {
    // SAFETY: the caller's checks are `all_rows`'s.
    unsafe { all_rows::<__m512, N, false>(p, count, ahead) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn avx512_bf16<const N: usize>(p: Product, count: usize, ahead: &mut Ahead) {
    // SAFETY: the caller's checks are `all_rows`'s.
    unsafe { all_rows::<__m512, N, true>(p, count, ahead) }
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "bf16")]
unsafe fn neon_bf16(p: Product, count: usize, ahead: &mut Ahead) {
    // SAFETY: the caller's checks are `all_rows`'s.
    unsafe { all_rows::<float32x4_t, 4, true>(p, count, ahead) }
}
