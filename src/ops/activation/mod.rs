//! Element-wise functions, and dropout.

#[cfg(any(feature = "cli", test))]
pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use crate::backend::{Array, Contract, Operands, Work};
use crate::random::Key;

/// An element-wise function whose derivative follows from its output. Both pass a NaN on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Function {
    Relu,
    Tanh,
}

/// `y = function(x)`. `y` may be `x`.
pub(crate) struct Activate<'a> {
    pub function: Function,
    pub x: &'a Array,
    pub y: &'a Array,
}

impl Contract for Activate<'_> {
    fn is_void(&self) -> bool {
        self.x.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { x, y, .. } = *self;
        let dtype = list.activation_type(x);
        list.maps(x, y, dtype, x.len());
    }

    fn work(&self) -> Work {
        let Self { x, y, .. } = *self;
        Work::over([x, y]).functions(x.len())
    }
}

/// The backward of [`Activate`], from its output. `dx` may be `dy`.
pub(crate) struct ActivateGradient<'a> {
    pub function: Function,
    pub y: &'a Array,
    pub dy: &'a Array,
    pub dx: &'a Array,
}

impl Contract for ActivateGradient<'_> {
    fn is_void(&self) -> bool {
        self.y.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { y, dy, dx, .. } = *self;
        let dtype = list.activation_type(y);
        list.reads(y, dtype, y.len());
        list.maps(dy, dx, dtype, y.len());
    }

    fn work(&self) -> Work {
        let Self { y, dy, dx, .. } = *self;
        Work::over([y, dy, dx])
    }
}

/// `y[i] = 0` if `key.uniform(i) < rate`, else `x[i] / (1 - rate)`. It is its own backward. `y` may be `x`.
pub(crate) struct Dropout<'a> {
    pub key: Key,
    pub rate: f32,
    pub x: &'a Array,
    pub y: &'a Array,
}

impl Contract for Dropout<'_> {
    fn is_void(&self) -> bool {
        self.x.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { x, y, .. } = *self;
        let dtype = list.activation_type(x);
        list.maps(x, y, dtype, x.len());
    }

    fn work(&self) -> Work {
        let Self { x, y, .. } = *self;
        Work::over([x, y]).functions(x.len())
    }
}
