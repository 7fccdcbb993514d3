//! Inputs on which a fault would show.
//!
//! Equal ids give equal vectors, among which attention has nothing to choose, so its gradient is zero whether or not
//! it is cut. The range of an integer input is unknown, so the module is asked what it takes.

use candle_core::{Device, Tensor};

use super::elements::norm;
use crate::Result;
use crate::layers::foreign::bench::{Bench, Draw};
use crate::layers::foreign::probe::attempt;
use crate::random::Key;

/// Bounds on an input's values, of which the first that the module takes is used. A mask has only the last.
const BOUNDS: [u32; 5] = [32, 8, 4, 3, 2];

/// Whether the outputs are finite; `None` if the module refuses the inputs.
fn is_finite(bench: &Bench, inputs: &[Tensor], training: bool) -> Result<Option<bool>> {
    attempt(|| {
        let norms: Result<f64> = bench.outputs(inputs, training)?.iter().map(norm).sum();
        Ok(Some(norms?.is_finite()))
    })
}

/// `inputs`, with these values in the one at `place`.
fn replaced(inputs: &[Tensor], place: usize, value: impl Fn(usize) -> u32) -> Result<Vec<Tensor>> {
    let like = &inputs[place];
    let values = Tensor::from_iter((0..like.elem_count()).map(value), &Device::Cpu)?;
    let mut inputs = inputs.to_vec();
    inputs[place] = values.to_dtype(like.dtype())?.reshape(like.shape())?;
    Ok(inputs)
}

/// Seeded inputs of this many `rows`, as varied as they can be while the outputs stay finite.
pub(super) fn varied(bench: &Bench, rows: usize, training: bool) -> Result<Vec<Tensor>> {
    let mut inputs = bench.inputs(rows, Draw::USUAL)?;
    if is_finite(bench, &inputs, training)? == Some(false) {
        inputs = bench.inputs(rows, Draw::POSITIVE)?;
    }
    let weights = bench.instance.tensors().flat_map(|(_, declared)| &declared.dims);
    let longest = weights.chain(inputs.iter().flat_map(Tensor::dims)).copied().max().unwrap_or(0);
    for place in 0..inputs.len() {
        if inputs[place].dtype().is_float() {
            continue;
        }
        // Ids index something, so a value beyond every dimension is refused. A mask takes any.
        // An operation's own kernels may check no bounds.
        let beyond = replaced(&inputs, place, |_| longest.max(255) as u32)?;
        let is_mask = bench.instance.module.has_backward || is_finite(bench, &beyond, training)?.is_some();
        let key = Key::new(place as u64).named("ids");
        let dims = inputs[place].dims();
        let width = dims.last().copied().filter(|_| dims.len() > 1).unwrap_or(usize::MAX);
        for bound in BOUNDS.into_iter().filter(|&bound| !is_mask || bound == 2) {
            // Zero is often padding, and a row of nothing else would give NaN.
            let value = |index: usize| {
                ((key.bits(index as u64) >> 32) as u32 % bound).max(index.is_multiple_of(width).into())
            };
            let candidate = replaced(&inputs, place, value)?;
            if is_finite(bench, &candidate, training)? == Some(true) {
                inputs = candidate;
                break;
            }
        }
    }
    Ok(inputs)
}
