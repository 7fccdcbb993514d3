//! The loops of element-wise kernels.

use super::level::vectorised;
use super::machine::Machine;
use super::view::ArrayView;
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
