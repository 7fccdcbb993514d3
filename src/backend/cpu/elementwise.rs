//! The loops of element-wise kernels.

use half::f16;

use super::level::vectorised;
use super::machine::Machine;
use super::simd::{from_bf16, round_to_bf16};
use super::view::{ArrayView, Element};
use crate::backend::array::Array;

/// Elements that are computed at once. It is a constant so that the loop has no check and no scalar end.
const STRETCH: usize = 128;
/// How far ahead to prefetch. A few cache lines at a time keep memory busy while the arithmetic runs.
const AHEAD: usize = 4 * STRETCH;

/// The `len` elements from `start`, and after them leftovers whose results are not used.
#[inline(always)]
fn stretch<'a>(
    view: ArrayView<'a>,
    start: usize,
    len: usize,
    buffer: &'a mut [f32; STRETCH],
) -> &'a [f32; STRETCH] {
    view.prefetch(start + AHEAD, STRETCH);
    if len == STRETCH {
        return view.read(start, buffer).try_into().expect("it reads as many as the buffer holds");
    }
    view.read_into(start, &mut buffer[..len]);
    buffer
}

/// `out[i] = value(i, inputs[..][i])`.
///
/// # Safety
/// `out` may be an input, but must not overlap one in part, and nothing else may be using it.
pub(crate) unsafe fn map<const N: usize>(
    cpu: Machine,
    inputs: [&Array; N],
    out: &Array,
    value: impl Fn(usize, [f32; N]) -> f32 + Sync,
) {
    // SAFETY: the caller's contract.
    unsafe {
        map_to_each(
            cpu,
            inputs,
            [out],
            #[inline(always)]
            |index, values| [value(index, values)],
        )
    };
}

/// [`map`] with an expression that is inlined into the loop however long it is, so that it vectorises.
macro_rules! map_inlined {
    ($cpu:expr, [$($input:ident),*], $out:expr, $value:expr) => {
        map($cpu, [$($input),*], $out, #[inline(always)] |_, [$($input),*]| $value)
    };
}
pub(crate) use map_inlined;

/// As [`map`], with several outputs of one size.
///
/// # Safety
/// As for [`map`], for each of `outs`.
#[allow(clippy::needless_range_loop, reason = "this form vectorises")]
pub(crate) unsafe fn map_to_each<const N: usize, const M: usize>(
    cpu: Machine,
    inputs: [&Array; N],
    outs: [&Array; M],
    value: impl Fn(usize, [f32; N]) -> [f32; M] + Sync,
) {
    let inputs = cpu.views(inputs);
    let outs = cpu.views(outs);
    vectorised!(cpu.ranges(outs[0].len(), 1), |range| {
        let mut buffers = [[0.0; STRETCH]; N];
        let mut results = [[0.0; STRETCH]; M];
        for start in range.clone().step_by(STRETCH) {
            let len = STRETCH.min(range.end - start);
            let mut values = [&[0.0; STRETCH]; N];
            for ((values, &input), buffer) in values.iter_mut().zip(&inputs).zip(&mut buffers) {
                *values = stretch(input, start, len, buffer);
            }
            outs.iter().for_each(|out| out.prefetch(start + AHEAD, STRETCH));
            for i in 0..STRETCH {
                // Plain loops: a build in many parts leaves iterators' calls here, and then cannot vectorise.
                let mut arguments = [0.0; N];
                for input in 0..N {
                    arguments[input] = values[input][i];
                }
                let each = value(start + i, arguments);
                for output in 0..M {
                    results[output][i] = each[output];
                }
            }
            for (out, results) in outs.iter().zip(&results) {
                // SAFETY: this range is the task's own, and it is done with its inputs there.
                unsafe { out.write(start, &results[..len]) };
            }
        }
    });
}

/// An activation as it is stored, for a loop that does too little arithmetic to afford a pass for each conversion.
/// A `u16` is a bf16. The conversions have no branch, so they vectorise. [`held`] chooses the type.
pub(crate) trait Held: Element + Default {
    fn widen(self) -> f32;

    fn narrow(value: f32) -> Self;

    /// [`Self::narrow`], for a value that [`Self::widen`] has given.
    #[inline(always)]
    fn restore(value: f32) -> Self {
        Self::narrow(value)
    }
}

impl Held for f32 {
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
    #[inline(always)]
    fn widen(self) -> f32 {
        from_bf16(self)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::restore(f32::from_bits(round_to_bf16(value)))
    }

    #[inline(always)]
    fn restore(value: f32) -> Self {
        (value.to_bits() >> 16) as u16
    }
}

/// What an f32's exponent has more than the same f16's, in its place.
const REBIAS: u32 = (127 - 15) << 23;
/// Of an f16: the bits of its infinity, and its least normal value.
const INFINITY: u32 = 0x7c00;
const LEAST_NORMAL: f32 = 1.0 / 16384.0;

impl Held for f16 {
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
