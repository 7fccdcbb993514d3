//! The gradients' norm, and the optimizers' update in place.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work, total};

/// One step of any optimizer. For each element, skipping the lines of a moment that is absent:
///
/// ```text
/// g = gradient * scale + l2 * w
/// second = second_keep * second + second_gain * g * g
/// root = sqrt(second) * root_scale + epsilon              (1 with no second moment)
/// if divide_first { g /= root; root = 1 }
/// first = first_keep * first + first_gain * g;  g = first
/// w = w * shrink - rate * g / root
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(crate) struct Rule {
    pub scale: f32,
    pub l2: f32,
    pub second_keep: f32,
    pub second_gain: f32,
    pub root_scale: f32,
    pub epsilon: f32,
    pub first_keep: f32,
    pub first_gain: f32,
    pub shrink: f32,
    pub rate: f32,
    pub divide_first: bool,
}

impl Rule {
    /// Leaves every weight and moment as it is, given finite gradients: the warm-up's update.
    pub(crate) const NO_CHANGE: Self = Self {
        scale: 0.0,
        l2: 0.0,
        second_keep: 1.0,
        second_gain: 0.0,
        root_scale: 0.0,
        epsilon: 1.0,
        first_keep: 1.0,
        first_gain: 0.0,
        shrink: 1.0,
        rate: 0.0,
        divide_first: false,
    };
}

/// A parameter with its gradient and moments: f32 arrays of one size.
#[derive(Clone, Copy)]
pub(crate) struct Slot<'a> {
    pub weight: &'a Array,
    pub gradient: &'a Array,
    pub first: Option<&'a Array>,
    pub second: Option<&'a Array>,
}

impl<'a> Slot<'a> {
    fn arrays(&self) -> impl Iterator<Item = &'a Array> + use<'a> {
        [self.weight, self.gradient].into_iter().chain(self.first).chain(self.second)
    }
}

/// Adds the sum of `(element * scale)²` over the f32 `arrays` to `totals`. A NaN or an infinity reaches it.
pub(crate) struct SumSquares<'a> {
    pub arrays: &'a [Array],
    pub scale: f32,
    pub totals: &'a Array,
}

impl Contract for SumSquares<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { arrays, totals, .. } = *self;
        list.void_if(arrays.is_empty());
        for array in arrays {
            list.reads(array, DType::F32, array.len());
        }
        list.writes(totals, DType::F64, total::COUNT);
        Work::over(arrays)
    }
}

/// Applies `rule` to each of `slots`.
pub(crate) struct Update<'a> {
    pub rule: Rule,
    pub slots: &'a [Slot<'a>],
}

impl Contract for Update<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { slots, .. } = *self;
        list.void_if(slots.is_empty());
        for slot in slots {
            let len = slot.weight.len();
            list.writes(slot.weight, DType::F32, len);
            list.reads(slot.gradient, DType::F32, len);
            list.writes(slot.first, DType::F32, len);
            list.writes(slot.second, DType::F32, len);
        }
        Work::over(slots.iter().flat_map(Slot::arrays).flat_map(|array| [array, array]))
    }
}
