//! Arithmetic in whole registers, for a loop whose speed must not depend on what the compiler vectorises.

use std::ops::{Add, Sub};

use candle_core::DType;

use super::held::Held;
use super::vector::Vector;

/// A [`Vector`] that converts, under the same contract. These forms are for four lanes.
pub(crate) trait Register: Vector {
    #[inline(always)]
    unsafe fn widen<T: Held>(from: *const T) -> Self {
        const { assert!(Self::LANES == 4) };
        // SAFETY: the trait's contract.
        unsafe {
            let [a, b, c, d] = from.cast::<[T; 4]>().read();
            Self::load([a.widen(), b.widen(), c.widen(), d.widen()].as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn narrow<T: Held>(self, to: *mut T) {
        // SAFETY: the trait's contract.
        unsafe {
            let [a, b, c, d] = spill::<_, 4>(self);
            to.cast::<[T; 4]>().write([T::narrow(a), T::narrow(b), T::narrow(c), T::narrow(d)]);
        }
    }

    /// Each lane rounded to bf16, beside its own of `high`. It needs what [`Vector::add_pairs`] needs.
    #[inline(always)]
    unsafe fn pair(self, high: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let (mut pairs, high) = (spill::<_, 16>(self), spill::<_, 16>(high));
            for lane in 0..Self::LANES {
                pairs[lane] = super::pair(pairs[lane], high[lane]);
            }
            Self::load(pairs.as_ptr())
        }
    }
}

/// # Safety
/// The processor must have `V`.
#[inline(always)]
unsafe fn spill<V: Vector, const N: usize>(vector: V) -> [f32; N] {
    const { assert!(V::LANES <= N) };
    let mut lanes = [0.0; N];
    // SAFETY: the caller's contract, and there is room.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    lanes
}

impl Register for [f32; 4] {}
#[cfg(target_arch = "aarch64")]
impl Register for std::arch::aarch64::float32x4_t {}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use super::super::NAN;
    use super::{DType, Held, Register, Vector};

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

/// A register that has been loaded, so that the processor is known to have it.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<V>(V);

impl<V: Register> Lanes<V> {
    pub(crate) const LEN: usize = V::LANES;

    /// # Safety
    /// The processor must have `V`, and `from` must be good for [`Self::LEN`] elements.
    #[inline(always)]
    pub(crate) unsafe fn load<T: Held>(from: *const T) -> Self {
        // SAFETY: the caller's contract.
        Self(unsafe { V::widen(from) })
    }

    /// # Safety
    /// `to` must be good for [`Self::LEN`] elements.
    #[inline(always)]
    pub(crate) unsafe fn store<T: Held>(self, to: *mut T) {
        // SAFETY: the caller's contract.
        unsafe { self.0.narrow(to) }
    }

    /// Each lane beside its own of `high`, as a product in [`pairs`](crate::backend::cpu::pairs) takes them.
    ///
    /// # Safety
    /// The level must multiply pairs in its registers.
    #[inline(always)]
    pub(crate) unsafe fn pair(self, high: Self) -> Self {
        // SAFETY: the caller's contract.
        Self(unsafe { self.0.pair(high.0) })
    }

    /// `self + factor * other`
    #[inline(always)]
    pub(crate) fn plus(self, factor: f32, other: Self) -> Self {
        // SAFETY: see the type.
        Self(unsafe { self.0.add_product(V::splat(factor), other.0) })
    }

    #[inline(always)]
    pub(crate) fn times(self, factor: f32) -> Self {
        // SAFETY: see the type.
        Self(unsafe { V::splat(-0.0) }).plus(factor, self)
    }
}

// The compiler drops the factors of one.
impl<V: Register> Add for Lanes<V> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.plus(1.0, other)
    }
}

impl<V: Register> Sub for Lanes<V> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.plus(-1.0, other)
    }
}

/// Compiles a block for each instruction set, with `$register` as the name of its [`Register`], and runs `level`'s.
///
/// # Safety
/// It goes in an `unsafe` block, which answers only for the body.
macro_rules! in_registers {
    ($level:expr, |$register:ident| $body:block) => {{
        use $crate::backend::cpu::level::{self as each, Isa};
        match $level.isa() {
            Isa::Baseline => {
                type $register = $crate::backend::cpu::Plain;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => {
                type $register = std::arch::aarch64::float32x4_t;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => {
                type $register = std::arch::x86_64::__m256;
                each::avx2(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                type $register = std::arch::x86_64::__m512;
                each::avx512(
                    #[inline(always)]
                    || $body,
                )
            }
        }
    }};
}
pub(crate) use in_registers;
