//! A product's operands as pairs of bf16, for the dot-product instructions.
//!
//! A pair takes an f32's place, so the innermost loop is the same, over half the depth.
//! Each element of the depth is paired with the next, as stored bf16 already is. An odd depth ends with a zero.

use candle_core::DType;

use super::amx::product::straighten;
use super::level::{Dots, Level, vectorised};
use super::micro::{self, LeftBlock, SKEW, STRIP};
use super::simd;

/// Whether a product of activations in `dtype` is multiplied in pairs. Its other operand is then rounded to bf16.
pub(crate) fn is_paired(level: Level, dtype: DType) -> bool {
    dtype == DType::BF16 && level.dots() != Dots::Widened
}

/// Whether pairs are multiplied so much faster than f32 that no method which needs f32 pays.
pub(crate) fn outrun_f32(level: Level, dtype: DType) -> bool {
    is_paired(level, dtype) && level.has_amx()
}

/// A paired `block` in the form that the product would otherwise copy it into for each panel.
pub(super) fn for_many_panels<'a>(
    level: Level,
    block: LeftBlock<'a>,
    [rows, depth]: [usize; 2],
    buffer: &'a mut [f32],
) -> LeftBlock<'a> {
    if block.depth_stride == 1 || !level.has_amx() {
        return block;
    }
    let row_stride = depth.next_multiple_of(STRIP);
    straighten(level, block, [0..rows, 0..depth], (buffer, row_stride));
    LeftBlock { values: buffer, row_stride, depth_stride: 1 }
}

/// `block`, of `rows` by `depth`, in pairs. `buffer` holds that many with [`SKEW`] added to each side.
pub(crate) fn left<'a>(
    level: Level,
    block: LeftBlock,
    [rows, depth]: [usize; 2],
    buffer: &'a mut [f32],
) -> LeftBlock<'a> {
    if block.depth_stride != 1 {
        assert_eq!(block.row_stride, 1);
        let depth_stride = rows + SKEW;
        pair_lines(level, (block.values, block.depth_stride), [depth, rows], (buffer, depth_stride));
        return LeftBlock { values: buffer, row_stride: 1, depth_stride };
    }
    let row_stride = depth.div_ceil(2) + SKEW;
    vectorised!(level, {
        for (row, to) in buffer.chunks_mut(row_stride).take(rows).enumerate() {
            narrow(level, &block.values[row * block.row_stride..][..depth], to);
        }
    });
    LeftBlock { values: buffer, row_stride, depth_stride: 1 }
}

/// `live` columns of `panel`, in pairs.
pub(super) fn right<'a>(level: Level, panel: &[f32], live: usize, buffer: &'a mut [f32]) -> &'a [f32] {
    let width = micro::panel_width(level);
    let depth = panel.len() / width;
    pair_lines(level, (panel, width), [depth, live], (buffer, width));
    &buffer[..depth.div_ceil(2) * width]
}

/// Pairs each of `depth` lines with the next.
pub(crate) fn pair_lines(
    level: Level,
    (from, from_stride): (&[f32], usize),
    [depth, len]: [usize; 2],
    (to, to_stride): (&mut [f32], usize),
) {
    let half = depth.div_ceil(2);
    let line = |k: usize| if k < depth { &from[k * from_stride..][..len] } else { &[] };
    vectorised!(level, {
        for k in 0..half {
            pair(level, line(2 * k), line(2 * k + 1), &mut to[k * to_stride..]);
        }
    });
}

/// Rounds two lines to bf16, and pairs them. Zeros stand for what `high` lacks.
#[inline(always)]
pub(crate) fn pair(level: Level, low: &[f32], high: &[f32], to: &mut [f32]) {
    let done = simd::pair_natively(level, low, high, to);
    let (low, high, to) = (&low[done..], &high[done..], &mut to[done..]);
    let (both, alone) = to[..low.len()].split_at_mut(high.len());
    for ((to, &low), &high) in both.iter_mut().zip(low).zip(high) {
        *to = simd::pair(low, high);
    }
    for (to, &low) in alone.iter_mut().zip(&low[high.len()..]) {
        *to = simd::pair(low, 0.0);
    }
}

/// Pairs as the bf16 that they hold, the low one first.
pub(crate) fn halves_mut(pairs: &mut [f32]) -> &mut [u16] {
    // SAFETY: any bits are either type, and an f32 is aligned for a u16.
    unsafe { std::slice::from_raw_parts_mut(pairs.as_mut_ptr().cast(), 2 * pairs.len()) }
}

/// Rounds `values` to bf16, and pairs each with the next. Call it from [`vectorised`] code, as [`pair`] too.
#[inline(always)]
pub(crate) fn narrow(level: Level, values: &[f32], to: &mut [f32]) {
    let (to, odd) = halves_mut(&mut to[..values.len().div_ceil(2)]).split_at_mut(values.len());
    odd.iter_mut().for_each(|last| *last = 0);
    let done = simd::narrow_natively(level, values, to);
    if done < values.len() {
        simd::narrow_bf16(level, &values[done..], &mut to[done..]);
    }
}

/// Pairs two lines of bf16.
#[inline(always)]
pub(crate) fn join(low: &[u16], high: &[u16], to: &mut [f32]) {
    for ((to, &low), &high) in to.iter_mut().zip(low).zip(high) {
        *to = f32::from_bits(u32::from(low) | u32::from(high) << 16);
    }
}

/// A pair's low and high value.
#[inline(always)]
pub(crate) fn split(pair: f32) -> [f32; 2] {
    [f32::from_bits(pair.to_bits() << 16), f32::from_bits(pair.to_bits() & 0xffff_0000)]
}
