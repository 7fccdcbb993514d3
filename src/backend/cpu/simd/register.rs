//! How each instruction set's register converts and selects.

use super::held::{Held, pair};
use super::vector::Vector;

/// Of any level's registers.
pub(crate) const MOST_LANES: usize = 16;

/// A [`Vector`] that converts and selects, under the same contract. These forms go lane by lane.
// SAFETY, throughout: that contract.
pub(crate) trait Register: Vector {
    #[inline(always)]
    unsafe fn widen<T: Held>(from: *const T) -> Self {
        unsafe {
            gather(
                #[inline(always)]
                |lane| from.add(lane).read().widen(),
            )
        }
    }

    #[inline(always)]
    unsafe fn narrow<T: Held>(self, to: *mut T) {
        unsafe {
            scatter(
                self,
                to,
                #[inline(always)]
                |value| T::narrow(value),
            )
        }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut u8) {
        unsafe {
            scatter(
                self,
                to,
                #[inline(always)]
                |value| value.to_bits() as u8,
            )
        }
    }

    /// Each lane rounded to bf16, beside its own of `high`. It needs what [`Vector::add_pairs`] needs.
    #[inline(always)]
    unsafe fn pair(self, high: Self) -> Self {
        unsafe {
            let (low, high) = (spill(self), spill(high));
            gather(
                #[inline(always)]
                |lane| pair(low[lane], high[lane]),
            )
        }
    }

    /// `then` in each lane that is above `other`'s or is NaN, and `otherwise` in the rest.
    #[inline(always)]
    unsafe fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
        unsafe {
            let (own, other, then, otherwise) = (spill(self), spill(other), spill(then), spill(otherwise));
            gather(
                #[inline(always)]
                |lane| {
                    let (then, otherwise) = (then[lane], otherwise[lane]);
                    if (own[lane] > other[lane]) | own[lane].is_nan() { then } else { otherwise }
                },
            )
        }
    }
}

/// # Safety
/// Here and in the next two, as for [`Vector`].
#[inline(always)]
unsafe fn spill<V: Vector>(vector: V) -> [f32; MOST_LANES] {
    let mut lanes = [0.0; MOST_LANES];
    // SAFETY: the caller's contract, and there is room.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    lanes
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "this form vectorises")]
unsafe fn gather<V: Vector>(value: impl Fn(usize) -> f32) -> V {
    let mut lanes = [0.0; MOST_LANES];
    for lane in 0..V::LANES {
        lanes[lane] = value(lane);
    }
    // SAFETY: as in `spill`.
    unsafe { V::load(lanes.as_ptr()) }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "this form vectorises")]
unsafe fn scatter<V: Vector, T>(vector: V, to: *mut T, convert: impl Fn(f32) -> T) {
    // SAFETY: the caller's contract.
    unsafe {
        let lanes = spill(vector);
        for lane in 0..V::LANES {
            to.add(lane).write(convert(lanes[lane]));
        }
    }
}

impl Register for f32 {}
impl Register for [f32; 4] {}
#[cfg(target_arch = "aarch64")]
impl Register for std::arch::aarch64::float32x4_t {}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use candle_core::DType;

    use super::super::held::NAN;
    use super::{Held, Register, Vector};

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
                _mm256_blendv_ps(
                    otherwise,
                    then,
                    _mm256_or_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(self, other), is_nan),
                )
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
                0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28,
                13, 29, 14, 30, 15, 31,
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
    pub(in super::super) fn round_sixteen(low: __m256, high: __m256) -> __m256i {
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
    pub(in super::super) unsafe fn round_natively(low: __m512, high: __m512) -> __m512i {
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
}
