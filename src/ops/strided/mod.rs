//! Permuting, slicing and broadcasting, and the sum that is a broadcast's gradient.

pub(super) mod check;
mod cpu;
mod cuda;
mod portable;
mod strides;

use candle_core::DType;

pub(crate) use self::strides::Strides;
use crate::backend::{Array, Contract, Operands, Work};

/// Copies a `view` of `from`, of any type.
pub(crate) struct Rearrange<'a> {
    pub from: &'a Array,
    pub view: Strides,
    pub to: &'a Array,
}

impl Contract for Rearrange<'_> {
    fn is_void(&self) -> bool {
        self.to.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { from, view, to } = *self;
        list.require(view.fits(from.len()) && [1, 2, 4, 8].contains(&from.dtype().size_in_bytes()));
        list.reads(from, from.dtype(), from.len());
        list.writes(to, from.dtype(), view.len());
    }

    fn work(&self) -> Work {
        Work::over([self.to, self.to])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Multiply,
}

/// `y = x + other` or `y = x * other`, through a `view` of `other`, which is `x`'s type or f32. `y` may be `x`.
pub(crate) struct Combine<'a> {
    pub operator: Operator,
    pub x: &'a Array,
    pub other: &'a Array,
    pub view: Strides,
    pub y: &'a Array,
}

impl Contract for Combine<'_> {
    fn is_void(&self) -> bool {
        self.y.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { x, other, view, y, .. } = *self;
        let dtype = list.activation_type(x);
        list.require(view.fits(other.len()) && view.inner_step() <= 1);
        list.require([dtype, DType::F32].contains(&other.dtype()));
        list.reads(other, other.dtype(), other.len());
        list.maps(x, y, dtype, view.len());
    }

    fn work(&self) -> Work {
        let Self { x, other, y, .. } = *self;
        Work::over([x, other, y])
    }
}

/// Sums `x`, `[outer, count, inner]`, over its middle dimension into the f32 `out`.
pub(crate) struct SumMiddle<'a> {
    pub x: &'a Array,
    pub out: &'a Array,
}

impl Contract for SumMiddle<'_> {
    fn is_void(&self) -> bool {
        self.out.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { x, out } = *self;
        let dtype = list.activation_type(x);
        let [outer, _, inner] = list.shape(x);
        list.reads(x, dtype, x.len());
        list.writes(out, DType::F32, outer.saturating_mul(inner));
    }

    fn work(&self) -> Work {
        Work::over([self.x, self.out])
    }
}
