//! Arithmetic in whole registers, for a loop whose speed must not depend on what the compiler vectorises.

use std::ops::{Add, Mul, Sub};

use super::held::Held;
use super::register::Register;

/// A register that has been loaded, so that the processor is known to have it.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<V>(V);

impl<V: Register> Lanes<V> {
    pub(crate) const LEN: usize = V::LANES;

    /// # Safety
    /// The processor must have `V`.
    #[inline(always)]
    pub(crate) unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller's contract.
        Self(unsafe { V::splat(value) })
    }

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

    /// # Safety
    /// As for [`Self::store`].
    #[inline(always)]
    pub(crate) unsafe fn store_low_bytes(self, to: *mut u8) {
        // SAFETY: the caller's contract.
        unsafe { self.0.store_low_bytes(to) }
    }

    /// See [`Register::if_above`].
    #[inline(always)]
    pub(crate) fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
        // SAFETY: see the type.
        Self(unsafe { self.0.if_above(other.0, then.0, otherwise.0) })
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
        self * unsafe { Self::splat(factor) }
    }
}

// The compiler drops this term of zero, and the factors of one below.
impl<V: Register> Mul for Lanes<V> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        // SAFETY: see the type.
        Self(unsafe { V::splat(-0.0).add_product(self.0, other.0) })
    }
}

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
        use $crate::backend::cpu::level::Isa;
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
                $crate::backend::cpu::level::avx2(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                type $register = std::arch::x86_64::__m512;
                $crate::backend::cpu::level::avx512(
                    #[inline(always)]
                    || $body,
                )
            }
        }
    }};
}
pub(crate) use in_registers;
