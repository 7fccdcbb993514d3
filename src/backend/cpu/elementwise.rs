//! The loop of an element-wise kernel.

use super::machine::Machine;
use super::simd::vectorised;
use super::view::{CHUNK, chunks};
use crate::backend::array::Array;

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
    let inputs = inputs.map(|input| cpu.view(input));
    let out = cpu.view(out);
    cpu.ranges(out.len(), 1, &|range| {
        vectorised!(cpu.level, {
            let mut buffers = [[0.0; CHUNK]; N];
            let mut results = [0.0; CHUNK];
            for (start, len) in chunks(range) {
                for (input, buffer) in inputs.iter().zip(&mut buffers) {
                    input.read_into(start, &mut buffer[..len]);
                }
                for (i, result) in results[..len].iter_mut().enumerate() {
                    *result = value(start + i, std::array::from_fn(|input| buffers[input][i]));
                }
                // SAFETY: this range is the task's own, and its inputs there have been copied.
                unsafe { out.write(start, &results[..len]) };
            }
        });
    });
}
