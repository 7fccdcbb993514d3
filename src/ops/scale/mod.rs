//! Multiplying by a constant.

pub(super) mod check;
mod cpu;
mod cuda;

use crate::backend::{Array, Contract, Operands, Work};

/// `y = factor * x`. `y` may be `x`.
pub(crate) struct Scale<'a> {
    pub factor: f32,
    pub x: &'a Array,
    pub y: &'a Array,
}

impl Contract for Scale<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { x, y, .. } = *self;
        list.void_if(y.is_empty());
        list.maps_activations(x, y);
        Work::over([x, y])
    }
}
