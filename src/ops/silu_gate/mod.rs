//! The middle of a gated feed-forward layer.

pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use crate::backend::{Array, Contract, Operands, Work};

/// `y = gate * sigmoid(gate) * up`. `y` may be `gate`.
pub(crate) struct SiluGate<'a> {
    pub gate: &'a Array,
    pub up: &'a Array,
    pub y: &'a Array,
}

impl Contract for SiluGate<'_> {
    fn is_void(&self) -> bool {
        self.y.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { gate, up, y } = *self;
        let dtype = list.activation_type(y);
        list.maps(gate, y, dtype, y.len());
        list.reads(up, dtype, y.len());
    }

    fn work(&self) -> Work {
        let Self { gate, up, y } = *self;
        Work::over([gate, up, y]).functions(y.len())
    }
}

/// `dgate` may be `gate`, and `dup` may be `up`.
pub(crate) struct SiluGateGradient<'a> {
    pub gate: &'a Array,
    pub up: &'a Array,
    pub dy: &'a Array,
    pub dgate: &'a Array,
    pub dup: &'a Array,
}

impl Contract for SiluGateGradient<'_> {
    fn is_void(&self) -> bool {
        self.dy.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { gate, up, dy, dgate, dup } = *self;
        let dtype = list.activation_type(dy);
        list.reads(dy, dtype, dy.len());
        list.maps(gate, dgate, dtype, dy.len());
        list.maps(up, dup, dtype, dy.len());
    }

    fn work(&self) -> Work {
        let Self { gate, up, dy, dgate, dup } = *self;
        Work::over([gate, up, dy, dgate, dup]).functions(dy.len())
    }
}
