//! Floats as they are stored, for a loop that does too little arithmetic to afford a pass for each conversion.

use candle_core::DType;
use half::f16;

#[inline(always)]
pub(crate) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// What every NaN is rounded to, since adding to one might carry it to infinity or zero.
pub(super) const NAN: u32 = 0x7fc0_0000;

/// To nearest, ties to even. The result is the upper half, and the lower is of no use.
#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { NAN } else { bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) }
}

/// Rounds both to bf16, and gives them in an f32's place.
#[inline(always)]
pub(crate) fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(round_to_bf16(low) >> 16 | round_to_bf16(high) & 0xffff_0000)
}

/// A number.
///
/// # Safety
/// Any bits must be a value of the type, and its alignment no stricter than its size.
pub(crate) unsafe trait Element: Copy + Sync {}

// SAFETY, for each: it is a plain integer or float.
unsafe impl Element for u8 {}
unsafe impl Element for u16 {}
unsafe impl Element for u32 {}
unsafe impl Element for i64 {}
unsafe impl Element for f16 {}
unsafe impl Element for f32 {}
unsafe impl Element for f64 {}

/// An f32, an f16, or a `u16` that is a bf16. The conversions have no branch, so they vectorise.
/// [`held`] chooses the type.
pub(crate) trait Held: Element {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    const DTYPE: DType;

    fn widen(self) -> f32;

    fn narrow(value: f32) -> Self;
}

impl Held for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Held for u16 {
    const DTYPE: DType = DType::BF16;

    #[inline(always)]
    fn widen(self) -> f32 {
        from_bf16(self)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        (round_to_bf16(value) >> 16) as u16
    }
}

/// What an f32's exponent has more than the same f16's, in its place.
const REBIAS: u32 = (127 - 15) << 23;
/// Of an f16: the bits of its infinity, and its least normal value.
const INFINITY: u32 = 0x7c00;
const LEAST_NORMAL: f32 = 1.0 / 16384.0;

impl Held for f16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let size = bits & 0x7fff;
        let subnormal = (size as i32 as f32 * (LEAST_NORMAL / 1024.0)).to_bits();
        let normal = (size << 13).wrapping_add(if size >= INFINITY { 2 * REBIAS } else { REBIAS });
        f32::from_bits((bits & 0x8000) << 16 | if size < 0x400 { subnormal } else { normal })
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let size = value.abs();
        // Beside a half, an f32's last place is a subnormal f16's.
        let subnormal = (size + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
        let odd = size.to_bits() >> 13 & 1;
        let normal = (size.to_bits().wrapping_sub(REBIAS).wrapping_add(0xfff + odd) >> 13).min(INFINITY);
        let number = if size < LEAST_NORMAL { subnormal } else { normal };
        let bits = if value.is_nan() { INFINITY | 0x200 } else { number };
        Self::from_bits((value.to_bits() >> 16 & 0x8000 | bits) as u16)
    }
}

/// Calls a method whose one generic parameter is the [`Held`] type of this array's elements.
macro_rules! held {
    ($array:expr, $self:ident.$method:ident($($argument:expr),*)) => {
        match $array.dtype() {
            candle_core::DType::BF16 => $self.$method::<u16>($($argument),*),
            candle_core::DType::F16 => $self.$method::<half::f16>($($argument),*),
            _ => $self.$method::<f32>($($argument),*),
        }
    };
}
pub(crate) use held;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_f16_is_widened_and_narrowed_as_the_half_crate_does() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            let wide = half.to_f32();
            assert!(
                half.widen().to_bits() == wide.to_bits() || (wide.is_nan() && half.widen().is_nan()),
                "{half}"
            );
            let tie = wide.midpoint(f16::from_bits(half.to_bits().wrapping_add(1)).to_f32());
            for value in
                [wide, tie, tie.next_down(), tie.next_up(), wide * 1.000_4, wide * 1e20, wide * 1e-33]
            {
                let (own, expected) = (f16::narrow(value), f16::from_f32(value));
                assert!(
                    own.to_bits() == expected.to_bits() || (own.is_nan() && expected.is_nan()),
                    "{value:e}"
                );
            }
        }
    }
}
