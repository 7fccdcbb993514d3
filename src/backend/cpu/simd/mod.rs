//! Registers, conversions, and the few loops that a compiler will not vectorise unaided.

mod held;
mod lanes;
mod register;
pub(super) mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use held::{Element, Held, held};
pub(super) use held::{from_bf16, pair};
pub(crate) use lanes::{Lanes, in_registers};
pub(crate) use register::{MOST_LANES, Register};

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::level::{Level, vectorised};

#[inline(never)]
pub(super) fn widen_bf16(level: Level, from: &[u16], to: &mut [f32]) {
    vectorised!(level, {
        for (wide, &bits) in to.iter_mut().zip(from) {
            *wide = from_bf16(bits);
        }
    });
}

#[inline(never)]
pub(super) fn narrow_bf16(level: Level, from: &[f32], to: &mut [u16]) {
    vectorised!(level, {
        let done = wide::narrow_bf16(level, from, to);
        for (narrow, value) in to[done..].iter_mut().zip(&from[done..]) {
            *narrow = u16::narrow(*value);
        }
    });
}

#[inline(never)]
pub(super) fn add_to_bf16(level: Level, values: &[f32], to: &mut [u16]) {
    vectorised!(level, {
        for (sum, value) in to.iter_mut().zip(values) {
            *sum = u16::narrow(from_bf16(*sum) + value);
        }
    });
}

#[inline(never)]
pub(super) fn widen_f16(level: Level, from: &[f16], to: &mut [f32]) {
    let done = wide::widen_f16(level, from, to);
    if done < from.len() {
        from[done..].convert_to_f32_slice(&mut to[done..]);
    }
}

#[inline(never)]
pub(super) fn narrow_f16(level: Level, from: &[f32], to: &mut [f16]) {
    let done = wide::narrow_f16(level, from, to);
    if done < from.len() {
        to[done..].convert_from_f32_slice(&from[done..]);
    }
}

/// `to[k * stride + j] = rows[j][k]`, for eight rows of one length.
pub(crate) fn transpose(level: Level, rows: [&[f32]; 8], to: &mut [f32], stride: usize) {
    for k in wide::transpose(level, rows, to, stride)..rows[0].len() {
        for (j, row) in rows.iter().enumerate() {
            to[k * stride + j] = row[k];
        }
    }
}

/// [`transpose`], from rows of an even number of bf16, which move in pairs.
pub(super) fn transpose_pairs(level: Level, rows: [&[u16]; 8], to: &mut [f32], stride: usize) {
    let rows = rows.map(|row| row.as_chunks::<2>().0);
    for k in wide::transpose(level, rows, to, stride)..rows[0].len() {
        for (j, row) in rows.iter().enumerate() {
            to[k * stride + j] = f32::from_bits(u32::from(row[k][0]) | u32::from(row[k][1]) << 16);
        }
    }
}

/// [`transpose`], from rows of bf16.
pub(super) fn transpose_bf16(level: Level, rows: [&[u16]; 8], to: &mut [f32], stride: usize) {
    for k in wide::transpose(level, rows, to, stride)..rows[0].len() {
        for (j, row) in rows.iter().enumerate() {
            to[k * stride + j] = from_bf16(row[k]);
        }
    }
}

pub(super) use wide::{claim_line, narrow_natively, pair_natively, prefetch_line};

/// Bytes in a cache line.
pub(super) const LINE: usize = 64;

/// Asks for the cache lines at these addresses, to write them if they are an output's. They need not exist.
#[inline(always)]
pub(super) fn prefetch(addresses: std::ops::Range<usize>, is_output: bool) {
    let lines = addresses.step_by(LINE);
    if is_output { lines.for_each(claim_line) } else { lines.for_each(prefetch_line) }
}

/// Each loop does as many whole vectors as it can, and says how many elements that was.
#[cfg(target_arch = "x86_64")]
mod wide {
    use std::arch::x86_64::*;

    use super::x86::{round_natively, round_sixteen};
    use super::{Level, Register, f16, vectorised};
    use crate::backend::cpu::level::Isa;

    #[inline(always)]
    pub(super) fn widen_f16(level: Level, from: &[f16], to: &mut [f32]) -> usize {
        if level.isa() == Isa::Baseline {
            return 0;
        }
        vectorised!(level, {
            for (from, to) in from.as_chunks::<8>().0.iter().zip(to.as_chunks_mut::<8>().0) {
                // SAFETY: the level has F16C, and each chunk is one whole vector.
                unsafe { _mm256_storeu_ps(to.as_mut_ptr(), __m256::widen(from.as_ptr())) };
            }
        });
        from.len() / 8 * 8
    }

    #[inline(always)]
    pub(super) fn narrow_f16(level: Level, from: &[f32], to: &mut [f16]) -> usize {
        if level.isa() == Isa::Baseline {
            return 0;
        }
        vectorised!(level, {
            for (from, to) in from.as_chunks::<8>().0.iter().zip(to.as_chunks_mut::<8>().0) {
                // SAFETY: the level has F16C, and each chunk is one whole vector.
                unsafe { _mm256_loadu_ps(from.as_ptr()).narrow(to.as_mut_ptr()) };
            }
        });
        from.len() / 8 * 8
    }

    /// AVX2 has no instruction that narrows, and the compiler packs each half of a vector on its own.
    #[inline(always)]
    pub(super) fn narrow_bf16(level: Level, from: &[f32], to: &mut [u16]) -> usize {
        if level.isa() != Isa::Avx2 {
            return 0;
        }
        for (from, to) in from.as_chunks::<16>().0.iter().zip(to.as_chunks_mut::<16>().0) {
            // SAFETY: the level has AVX2, and each chunk is two whole vectors that become one.
            unsafe {
                let [low, high] = [_mm256_loadu_ps(from.as_ptr()), _mm256_loadu_ps(from[8..].as_ptr())];
                let packed = round_sixteen(low, high);
                _mm256_storeu_si256(to.as_mut_ptr().cast(), packed);
            }
        }
        from.len().min(to.len()) / 16 * 16
    }

    /// Only for a product's operand: the instruction turns a denormal to zero, as the product would.
    #[inline(always)]
    pub(in crate::backend::cpu) fn narrow_natively(level: Level, from: &[f32], to: &mut [u16]) -> usize {
        if !level.has_bf16() {
            return 0;
        }
        let (vectors, odd) = from.as_chunks::<16>().0.as_chunks::<2>();
        let (both, rest) = to[..from.len()].as_chunks_mut::<32>();
        if let ([last], Some(to)) = (odd, rest.first_chunk_mut::<16>()) {
            // SAFETY: such a level has the instruction, and the chunk is half a vector.
            unsafe {
                let last = _mm512_loadu_ps(last.as_ptr());
                _mm256_storeu_si256(
                    to.as_mut_ptr().cast(),
                    _mm512_castsi512_si256(round_natively(last, last)),
                )
            };
        }
        for ([low, high], to) in vectors.iter().zip(both) {
            // SAFETY: such a level has the instruction, and each chunk is one whole vector.
            unsafe {
                let both = round_natively(_mm512_loadu_ps(low.as_ptr()), _mm512_loadu_ps(high.as_ptr()));
                _mm512_storeu_si512(to.as_mut_ptr().cast(), both)
            };
        }
        from.len() / 16 * 16
    }

    /// The same, with each of `low` beside its own of `high`.
    #[inline(always)]
    pub(in crate::backend::cpu) fn pair_natively(
        level: Level,
        low: &[f32],
        high: &[f32],
        to: &mut [f32],
    ) -> usize {
        if !level.has_bf16() {
            return 0;
        }
        let vectors = low.as_chunks::<16>().0.iter().zip(high.as_chunks::<16>().0);
        for ((low, high), to) in vectors.zip(to.as_chunks_mut::<16>().0) {
            // SAFETY: such a level has the instructions, and each chunk is one whole vector.
            unsafe {
                let pairs = _mm512_loadu_ps(low.as_ptr()).pair(_mm512_loadu_ps(high.as_ptr()));
                _mm512_storeu_ps(to.as_mut_ptr(), pairs);
            }
        }
        low.len().min(high.len()).min(to.len()) / 16 * 16
    }

    /// `T` is any 32 bits, or the bits of a bf16, which move in pairs and are then widened.
    #[inline(always)]
    pub(super) fn transpose<T>(level: Level, rows: [&[T]; 8], to: &mut [f32], stride: usize) -> usize {
        let length = rows[0].len();
        if level.isa() == Isa::Baseline || length == 0 {
            return 0;
        }
        assert!(rows.iter().all(|row| row.len() == length));
        assert!((length - 1).saturating_mul(stride).saturating_add(8) <= to.len());
        let per_load = size_of::<__m128>() / size_of::<T>();
        let mut done = 0;
        vectorised!(level, {
            while done + per_load <= length {
                // SAFETY: the level has AVX2, and the assertions above cover each load and store.
                unsafe {
                    let from = |row: usize| rows[row].as_ptr().add(done).cast();
                    let a = _mm256_loadu2_m128(from(4), from(0));
                    let b = _mm256_loadu2_m128(from(5), from(1));
                    let c = _mm256_loadu2_m128(from(6), from(2));
                    let d = _mm256_loadu2_m128(from(7), from(3));
                    let ab_low = _mm256_unpacklo_ps(a, b);
                    let ab_high = _mm256_unpackhi_ps(a, b);
                    let cd_low = _mm256_unpacklo_ps(c, d);
                    let cd_high = _mm256_unpackhi_ps(c, d);
                    let columns = [
                        _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                        _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                        _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                        _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
                    ];
                    let out = to.as_mut_ptr().add(done * stride);
                    for (k, column) in columns.into_iter().enumerate() {
                        if size_of::<T>() == size_of::<f32>() {
                            _mm256_storeu_ps(out.add(k * stride), column);
                            continue;
                        }
                        let pairs = _mm256_castps_si256(column);
                        let even = _mm256_slli_epi32::<16>(pairs);
                        let odd = _mm256_and_si256(pairs, _mm256_set1_epi32(-1 << 16));
                        _mm256_storeu_si256(out.add(2 * k * stride).cast(), even);
                        _mm256_storeu_si256(out.add((2 * k + 1) * stride).cast(), odd);
                    }
                }
                done += per_load;
            }
        });
        done
    }

    #[inline(always)]
    pub(in crate::backend::cpu) fn prefetch_line(address: usize) {
        // SAFETY: a prefetch cannot fault, and every x86-64 has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address as *const i8) };
    }

    /// A line that was merely prefetched would have to be taken from the other cores again by the store.
    #[inline(always)]
    pub(in crate::backend::cpu) fn claim_line(address: usize) {
        // SAFETY: it cannot fault, and does nothing on an x86-64 that lacks it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
        };
    }
}

/// Elsewhere the plain loops do it all.
#[cfg(not(target_arch = "x86_64"))]
mod wide {
    use super::{Level, f16};

    pub(super) fn widen_f16(_: Level, _: &[f16], _: &mut [f32]) -> usize {
        0
    }

    pub(super) fn narrow_f16(_: Level, _: &[f32], _: &mut [f16]) -> usize {
        0
    }

    pub(super) fn narrow_bf16(_: Level, _: &[f32], _: &mut [u16]) -> usize {
        0
    }

    pub(in crate::backend::cpu) fn narrow_natively(_: Level, _: &[f32], _: &mut [u16]) -> usize {
        0
    }

    pub(in crate::backend::cpu) fn pair_natively(_: Level, _: &[f32], _: &[f32], _: &mut [f32]) -> usize {
        0
    }

    pub(super) fn transpose<T>(_: Level, _: [&[T]; 8], _: &mut [f32], _: usize) -> usize {
        0
    }

    pub(in crate::backend::cpu) fn prefetch_line(_: usize) {}

    pub(in crate::backend::cpu) fn claim_line(_: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_narrows_to_the_nearest_bf16() {
        // Every exponent and every kind of NaN, at ties and on both sides of them. The last vector is not whole.
        let low_bits = [0, 0x7fff, 0x8000, 0x8001, 0xffff];
        let all = (0..1 << 16).flat_map(|high| low_bits.map(|low| f32::from_bits(high << 16 | low)));
        let values: Vec<f32> = all.chain([1.5; 7]).collect();
        for level in Level::available() {
            let mut narrow = vec![0; values.len()];
            narrow_bf16(level, &values, &mut narrow);
            for (&value, bits) in values.iter().zip(narrow) {
                let expected = if value.is_nan() { half::bf16::NAN } else { half::bf16::from_f32(value) };
                assert_eq!(bits, expected.to_bits(), "{value:e} on {level:?}");
            }
        }
    }
}
