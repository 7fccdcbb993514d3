//! How the registers of x86-64 convert and select.

use std::arch::x86_64::*;

use candle_core::DType;

use super::held::{Held, NAN};
use super::register::Register;
use super::vector::Vector;

impl Register for __m128 {}

// SAFETY, throughout: the trait's contract.
impl Register for __m256 {
    #[inline(always)]
    unsafe fn widen<T: Held>(from: *const T) -> Self {
        unsafe {
            match T::DTYPE {
                DType::BF16 => {
                    let bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))
                }
                DType::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                _ => Self::load(from.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn narrow<T: Held>(self, to: *mut T) {
        unsafe {
            let halves = match T::DTYPE {
                DType::BF16 => _mm256_castsi256_si128(round_sixteen(self, self)),
                DType::F16 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self),
                _ => return self.store(to.cast()),
            };
            _mm_storeu_si128(to.cast(), halves);
        }
    }

    #[inline(always)]
    unsafe fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
        unsafe {
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(self, self);
            _mm256_blendv_ps(otherwise, then, _mm256_or_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(self, other), is_nan))
        }
    }
}

// SAFETY, throughout: the trait's contract.
impl Register for __m512 {
    #[inline(always)]
    unsafe fn widen<T: Held>(from: *const T) -> Self {
        unsafe {
            match T::DTYPE {
                DType::BF16 => {
                    let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))
                }
                DType::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                _ => Self::load(from.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn narrow<T: Held>(self, to: *mut T) {
        unsafe {
            let halves = match T::DTYPE {
                DType::BF16 => {
                    let bits = _mm512_castps_si512(self);
                    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                    let rounded = _mm512_mask_add_epi32(
                        _mm512_set1_epi32(NAN as i32),
                        _mm512_cmp_ps_mask::<_CMP_ORD_Q>(self, self),
                        bits,
                        _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)),
                    );
                    _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded))
                }
                DType::F16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self),
                _ => return self.store(to.cast()),
            };
            _mm256_storeu_si256(to.cast(), halves);
        }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut u8) {
        unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(self))) }
    }

    #[inline(always)]
    unsafe fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
        unsafe {
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self);
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self, other) | is_nan, otherwise, then)
        }
    }

    #[inline(always)]
    unsafe fn pair(self, high: Self) -> Self {
        const TURNS: [u16; 32] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13,
            29, 14, 30, 15, 31,
        ];
        unsafe {
            let turns = _mm512_loadu_si512(TURNS.as_ptr().cast());
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(turns, round_natively(self, high)))
        }
    }
}

/// Rounds two vectors to one of bf16, `low` first.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn round_sixteen(low: __m256, high: __m256) -> __m256i {
    let round = |values| {
        let bits = _mm256_castps_si256(values);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
        _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, _mm256_set1_epi32(NAN as i32), is_nan))
    };
    _mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi32(round(low), round(high)))
}

/// The same by one instruction. It is assembly so that it inlines where only AVX-512 is enabled.
///
/// # Safety
/// The processor must have AVX-512's bf16 instructions.
#[target_feature(enable = "avx512f")]
#[inline]
pub(super) unsafe fn round_natively(low: __m512, high: __m512) -> __m512i {
    let rounded;
    // SAFETY: the caller's contract, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vcvtne2ps2bf16 {}, {}, {}",
            lateout(zmm_reg) rounded,
            in(zmm_reg) high,
            in(zmm_reg) low,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    rounded
}
