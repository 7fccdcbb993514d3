//! Max pooling, and the mean over an image.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Window, Work};

/// Requires shapes that a max-pool's `window` leads between, and gives the activations' type.
fn slides(list: &mut Operands, window: Window, x: &Array, y: &Array) -> DType {
    let input = list.shape(x);
    let output = list.shape(y);
    list.require(window.leads(input, output) && x.width() == y.width() && window.size <= MaxPool::MOST_SIZE);
    list.activation_type(x)
}

/// Requires `[N,H,W,C]` images with some pixels and their `[N,C]` means, and gives their type.
fn averages(list: &mut Operands, x: &Array, y: &Array) -> DType {
    let [images, _, _, channels] = list.shape(x);
    list.require(y.dims() == [images, channels] && !x.is_empty());
    list.activation_type(x)
}

/// `choice` is u8 like `y`: the first largest cell, as `row * size + column` within the window.
/// Padding is never chosen. A NaN beats any number.
pub(crate) struct MaxPool<'a> {
    pub window: Window,
    pub x: &'a Array,
    /// f32 `[C]`. Where one is below zero, its channel's smallest cell is taken.
    pub signs: Option<&'a Array>,
    pub y: &'a Array,
    pub choice: &'a Array,
}

impl MaxPool<'_> {
    /// The widest window whose cells a byte can number.
    pub(crate) const MOST_SIZE: usize = 16;
}

impl Contract for MaxPool<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { window, x, signs, y, choice } = *self;
        list.void_if(y.is_empty());
        let dtype = slides(list, window, x, y);
        list.reads(x, dtype, x.len());
        list.reads(signs, DType::F32, x.width());
        list.writes(y, dtype, y.len());
        list.writes(choice, DType::U8, y.len());
        Work::over([x, y, choice])
    }
}

/// Each pixel gets the gradients of the windows that chose it.
pub(crate) struct MaxPoolGradient<'a> {
    pub window: Window,
    pub dy: &'a Array,
    pub choice: &'a Array,
    pub dx: &'a Array,
}

impl Contract for MaxPoolGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { window, dy, choice, dx } = *self;
        list.void_if(dx.is_empty());
        let dtype = slides(list, window, dx, dy);
        list.reads(dy, dtype, dy.len());
        list.reads(choice, DType::U8, dy.len());
        list.writes(dx, dtype, dx.len());
        Work::over([dx, dy, choice])
    }
}

/// `[N,H,W,C]` to `[N,C]`.
pub(crate) struct MeanPool<'a> {
    pub x: &'a Array,
    pub y: &'a Array,
}

impl Contract for MeanPool<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { x, y } = *self;
        list.void_if(y.is_empty());
        let dtype = averages(list, x, y);
        list.reads(x, dtype, x.len());
        list.writes(y, dtype, y.len());
        Work::over([x, y])
    }
}

/// `[N,C]` to `[N,H,W,C]`.
pub(crate) struct MeanPoolGradient<'a> {
    pub dy: &'a Array,
    pub dx: &'a Array,
}

impl Contract for MeanPoolGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { dy, dx } = *self;
        list.void_if(dx.is_empty());
        let dtype = averages(list, dx, dy);
        list.reads(dy, dtype, dy.len());
        list.writes(dx, dtype, dx.len());
        Work::over([dx, dy])
    }
}
