//! What a register must do besides arithmetic.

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
