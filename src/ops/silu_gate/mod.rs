//! The middle of a gated feed-forward layer.

pub(super) mod check;
mod cpu;
mod cuda;

use crate::backend::{Array, Contract, Operands, Work};

/// `y = gate * sigmoid(gate) * up`. `y` may be `gate`.
pub(crate) struct SiluGate<'a> {
    pub gate: &'a Array,
    pub up: &'a Array,
    pub y: &'a Array,
}

impl Contract for SiluGate<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { gate, up, y } = *self;
        list.void_if(y.is_empty());
        let dtype = list.maps_activations(gate, y);
        list.reads(up, dtype, y.len());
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
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { gate, up, dy, dgate, dup } = *self;
        list.void_if(dy.is_empty());
        let dtype = list.reads_activations(dy);
        list.maps(gate, dgate, dtype, dy.len());
        list.maps(up, dup, dtype, dy.len());
        Work::over([gate, up, dy, dgate, dup]).functions(dy.len())
    }
}
