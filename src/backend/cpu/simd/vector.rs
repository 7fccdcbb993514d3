//! Each instruction set's register, as the innermost loop of a product uses it.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// A register of f32 lanes.
///
/// # Safety
/// The processor must have the method's instructions, and a pointer must be good for `LANES` elements.
pub(crate) trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self + a * b`
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    /// The same where each lane of `a` and `b` is a pair of bf16, and both products are added.
    unsafe fn add_pairs(self, a: Self, b: Self) -> Self;
}

/// What the target always has. Whether the compiler keeps arrays in registers changes from build to build.
#[cfg(target_arch = "x86_64")]
pub(crate) type Plain = __m128;
#[cfg(not(target_arch = "x86_64"))]
pub(crate) type Plain = [f32; 4];

macro_rules! vector {
    ($type:ty, $lanes:literal, $splat:expr, $add_product:expr, $add_pairs:expr) => {
        // SAFETY, throughout: the trait's contract.
        #[allow(unused_unsafe)]
        impl Vector for $type {
            const LANES: usize = $lanes;
            #[inline(always)]
            unsafe fn splat(value: f32) -> Self {
                unsafe { $splat(value) }
            }
            #[inline(always)]
            unsafe fn load(from: *const f32) -> Self {
                unsafe { from.cast::<Self>().read_unaligned() }
            }
            #[inline(always)]
            unsafe fn store(self, to: *mut f32) {
                unsafe { to.cast::<Self>().write_unaligned(self) }
            }
            #[inline(always)]
            unsafe fn add_product(self, a: Self, b: Self) -> Self {
                unsafe { $add_product(a, b, self) }
            }
            #[inline(always)]
            unsafe fn add_pairs(self, a: Self, b: Self) -> Self {
                unsafe { $add_pairs(a, b, self) }
            }
        }
    };
}

#[inline(always)]
fn splat_four(value: f32) -> [f32; 4] {
    [value; 4]
}

#[inline(always)]
fn multiply_add_four(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
    std::array::from_fn(|lane| c[lane] + a[lane] * b[lane])
}

#[inline(always)]
fn emulate_pairs_four(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
    let low = |pairs: [f32; 4]| pairs.map(|pair| f32::from_bits(pair.to_bits() << 16));
    let high = |pairs: [f32; 4]| pairs.map(|pair| f32::from_bits(pair.to_bits() & 0xffff_0000));
    multiply_add_four(low(a), low(b), multiply_add_four(high(a), high(b), c))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse2")]
#[inline]
fn emulate_pairs_in_sse(a: __m128, b: __m128, c: __m128) -> __m128 {
    // SAFETY: both types are four f32.
    unsafe {
        let [a, b, c] = std::mem::transmute::<[__m128; 3], [[f32; 4]; 3]>([a, b, c]);
        std::mem::transmute::<[f32; 4], __m128>(emulate_pairs_four(a, b, c))
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
#[inline]
fn emulate_pairs_eight(a: __m256, b: __m256, c: __m256) -> __m256 {
    let low = |pairs| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs)));
    let high = |pairs| _mm256_and_ps(pairs, _mm256_castsi256_ps(_mm256_set1_epi32(-1 << 16)));
    _mm256_fmadd_ps(low(a), low(b), _mm256_fmadd_ps(high(a), high(b), c))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
#[inline]
fn vdpbf16ps(a: __m512, b: __m512, c: __m512) -> __m512 {
    // SAFETY: both types are any 512 bits.
    let pairs = |lanes| unsafe { std::mem::transmute::<__m512, __m512bh>(lanes) };
    _mm512_dpbf16_ps(c, pairs(a), pairs(b))
}

/// Rust has no intrinsic for it.
#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "bf16")]
#[inline]
fn bfdot(a: float32x4_t, b: float32x4_t, mut c: float32x4_t) -> float32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        std::arch::asm!(
            "bfdot {c:v}.4s, {a:v}.8h, {b:v}.8h",
            c = inout(vreg) c,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    c
}

vector!(f32, 1, std::convert::identity, |a, b, sum| sum + a * b, |a, b, sum| emulate_pairs_four(
    [a; 4], [b; 4], [sum; 4]
)[0]);
vector!([f32; 4], 4, splat_four, multiply_add_four, emulate_pairs_four);
#[cfg(target_arch = "x86_64")]
vector!(__m128, 4, _mm_set1_ps, |a, b, sum| _mm_add_ps(sum, _mm_mul_ps(a, b)), emulate_pairs_in_sse);
#[cfg(target_arch = "x86_64")]
vector!(__m256, 8, _mm256_set1_ps, _mm256_fmadd_ps, emulate_pairs_eight);
#[cfg(target_arch = "x86_64")]
vector!(__m512, 16, _mm512_set1_ps, _mm512_fmadd_ps, vdpbf16ps);
#[cfg(target_arch = "aarch64")]
vector!(float32x4_t, 4, vdupq_n_f32, |a, b, sum| vfmaq_f32(sum, a, b), bfdot);
