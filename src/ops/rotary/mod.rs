//! Rotary position embedding.

pub(super) mod check;
mod cpu;
mod cuda;

use crate::backend::{Array, Contract, Operands, Work};

/// The frequencies travel among a CUDA kernel's arguments.
pub(crate) const MOST_PAIRS: usize = 256;

/// In heads of `2 P` elements, turns elements `i` and `P + i` by the f32 product of the position and
/// `frequencies[i]`, or back if `inverse`. `x` is batch-major, `[B, T, heads * 2 P]`. `y` may be `x`.
pub(crate) struct Rotate<'a> {
    pub frequencies: &'a [f32],
    /// The position of the first step.
    pub first: usize,
    pub inverse: bool,
    pub x: &'a Array,
    pub y: &'a Array,
}

impl Contract for Rotate<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { frequencies, first, x, y, .. } = *self;
        list.void_if(x.is_empty());
        let [_, steps, width] = list.shape(x);
        let pairs = frequencies.len();
        list.require((1..=MOST_PAIRS).contains(&pairs) && width.is_multiple_of(2 * pairs));
        list.require(first.checked_add(steps).is_some());
        list.maps_activations(x, y);
        Work::over([x, y])
    }
}
