//! Convolution and its two gradients.

pub(super) mod check;
mod cpu;
mod cpu_filters;
mod cpu_lines;
mod cpu_operands;
mod cuda;
mod winograd;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Window, Work};

/// Requires shapes that `window` and `weight` lead between, and gives the activations' type.
fn agree(list: &mut Operands, window: Window, x: &Array, weight: &Array, y: &Array) -> DType {
    let input @ [_, _, _, channels] = list.shape(x);
    let output @ [_, _, _, filters] = list.shape(y);
    list.require(
        window.leads(input, output) && weight.dims() == [filters, channels, window.size, window.size],
    );
    list.require(!weight.is_empty());
    list.activation_type(x)
}

fn work(x: &Array, weight: &Array, y: &Array) -> Work {
    Work { flops: 2.0 * y.height() as f64 * weight.len() as f64, ..Work::over([x, weight, y]) }
}

/// `weight` is f32 `[O,C,size,size]` and `y` is `[N,OH,OW,O]`.
pub(crate) struct Conv<'a> {
    pub window: Window,
    pub x: &'a Array,
    pub weight: &'a Array,
    pub y: &'a Array,
}

impl Contract for Conv<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { window, x, weight, y } = *self;
        list.void_if(y.is_empty());
        let dtype = agree(list, window, x, weight, y);
        list.reads(x, dtype, x.len());
        list.reads(weight, DType::F32, weight.len());
        list.writes(y, dtype, y.len());
        work(x, weight, y)
    }
}

/// Writes `dx`, or adds to it.
pub(crate) struct ConvInputGradient<'a> {
    pub window: Window,
    pub dy: &'a Array,
    pub weight: &'a Array,
    pub dx: &'a Array,
    pub accumulate: bool,
}

impl Contract for ConvInputGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { window, dy, weight, dx, .. } = *self;
        list.void_if(dx.is_empty());
        let dtype = agree(list, window, dx, weight, dy);
        list.writes(dx, dtype, dx.len());
        list.reads(weight, DType::F32, weight.len());
        list.reads(dy, dtype, dy.len());
        work(dx, weight, dy)
    }
}

/// Adds to `dweight`.
pub(crate) struct ConvWeightGradient<'a> {
    pub window: Window,
    pub x: &'a Array,
    pub dy: &'a Array,
    pub dweight: &'a Array,
}

impl Contract for ConvWeightGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { window, x, dy, dweight } = *self;
        list.void_if(dy.is_empty());
        let dtype = agree(list, window, x, dweight, dy);
        list.reads(x, dtype, x.len());
        list.writes(dweight, DType::F32, dweight.len());
        list.reads(dy, dtype, dy.len());
        work(x, dweight, dy)
    }
}
