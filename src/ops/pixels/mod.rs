//! A batch's images as activations.

pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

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
    fn is_void(&self) -> bool {
        self.to.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { from, to, .. } = *self;
        let [images, height, width, channels] = list.shape(to);
        list.require(channels == 3);
        if from.dtype() == DType::U8 {
            list.require(from.dims() == to.dims());
        } else {
            list.require(from.dtype() == DType::F32 && from.dims() == [images, 3, height, width]);
        }
        let dtype = list.activation_type(to);
        list.reads(from, from.dtype(), to.len());
        list.writes(to, dtype, to.len());
    }

    fn work(&self) -> Work {
        let Self { from, to, .. } = *self;
        Work::over([from, to])
    }
}
