//! What layer normalisation and RMS normalisation share.

use candle_core::DType;

use crate::backend::cuda::Span;
use crate::backend::{Array, Operands};

/// Each row of `x`, divided by `sqrt(mean(x²) + epsilon)` and multiplied by the f32 `weight`.
/// Layer normalisation subtracts the row's mean first.
#[derive(Clone, Copy)]
pub(crate) struct RowNorm<'a> {
    pub x: &'a Array,
    pub weight: &'a Array,
    pub epsilon: f32,
}

impl<'a> RowNorm<'a> {
    /// Lists the operands of a forward, in which `y` may be `x`.
    pub(super) fn declare_forward(self, list: &mut Operands<'a>, y: &'a Array) {
        list.void_if(y.is_empty());
        list.reads(self.weight, DType::F32, self.x.width());
        list.require(y.dims() == self.x.dims());
        list.maps_activations(self.x, y);
    }

    /// Lists the operands of a backward, in which `dx` may be `dy`.
    pub(super) fn declare_backward(self, list: &mut Operands<'a>, dy: &'a Array, dx: &'a Array) {
        list.void_if(dy.is_empty());
        list.reads(self.weight, DType::F32, self.x.width());
        list.require(dx.dims() == self.x.dims());
        let dtype = list.reads_activations(self.x);
        list.maps(dy, dx, dtype, dx.len());
    }

    pub(super) fn on_gpu(self) -> GpuRows {
        GpuRows { x: self.x.into(), weight: self.weight.into(), width: self.x.width(), epsilon: self.epsilon }
    }
}

/// The kernels' `LayerRows` and `RmsRows`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct GpuRows {
    pub x: Span,
    pub weight: Span,
    width: usize,
    epsilon: f32,
}
