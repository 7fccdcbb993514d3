//! Multiplying by a constant.

pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use crate::backend::{Array, Contract, Operands, Work};

/// `y = factor * x`. `y` may be `x`.
pub(crate) struct Scale<'a> {
    pub factor: f32,
    pub x: &'a Array,
    pub y: &'a Array,
}

impl Contract for Scale<'_> {
    fn is_void(&self) -> bool {
        self.y.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let dtype = list.activation_type(self.y);
        list.maps(self.x, self.y, dtype, self.y.len());
    }

    fn work(&self) -> Work {
        Work::over([self.x, self.y])
    }
}
