//! A batch's images as activations.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// Images as activations `[N,H,W,3]`. From u8 `[N,H,W,3]`, channel `c` becomes
/// `byte * scale[c] + shift[c]`; from f32 `[N,3,H,W]` only the layout and the type change.
pub(crate) struct Pixels<'a> {
    pub from: &'a Array,
    pub scale: [f32; 3],
    pub shift: [f32; 3],
    pub to: &'a Array,
}

impl Contract for Pixels<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { from, to, .. } = *self;
        list.void_if(to.is_empty());
        let [images, height, width, channels] = list.shape(to);
        list.require(channels == 3);
        let is_bytes = from.dtype() == DType::U8 && from.dims() == to.dims();
        let is_planes = from.dtype() == DType::F32 && from.dims() == [images, 3, height, width];
        list.require(is_bytes || is_planes);
        let dtype = list.activation_type(to);
        list.reads(from, from.dtype(), to.len());
        list.writes(to, dtype, to.len());
        Work::over([from, to])
    }
}
