//! The masked softmax of causal attention.

#[cfg(any(feature = "cli", test))]
pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// The softmax of each row of the f32 `scores` times the positive `scale`. The last `group` rows see
/// every column, and each `group` before them one fewer; the rest get zero. `weights` may be `scores`.
pub(crate) struct CausalSoftmax<'a> {
    pub scores: &'a Array,
    pub group: usize,
    pub scale: f32,
    pub weights: &'a Array,
}

impl Contract for CausalSoftmax<'_> {
    fn is_void(&self) -> bool {
        self.scores.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { scores, group, weights, .. } = *self;
        let dtype = list.activation_type(weights);
        list.require(weights.dims() == scores.dims());
        // Even the first row sees a column.
        list.require(group > 0 && scores.height().div_ceil(group) <= scores.width());
        list.in_place(|list| {
            list.reads(scores, DType::F32, scores.len());
            list.writes(weights, dtype, scores.len());
        });
    }

    fn work(&self) -> Work {
        let Self { scores, weights, .. } = *self;
        Work::over([scores, weights]).functions(scores.len())
    }
}

/// `dscores = scale * weights * (dweights - weights · dweights)`, with f32 `dweights`.
/// `dscores` may be `weights`.
pub(crate) struct SoftmaxGradient<'a> {
    pub weights: &'a Array,
    pub dweights: &'a Array,
    pub scale: f32,
    pub dscores: &'a Array,
}

impl Contract for SoftmaxGradient<'_> {
    fn is_void(&self) -> bool {
        self.weights.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { weights, dweights, dscores, .. } = *self;
        let dtype = list.activation_type(weights);
        list.require(dscores.dims() == weights.dims());
        list.maps(weights, dscores, dtype, weights.len());
        list.reads(dweights, DType::F32, weights.len());
    }

    fn work(&self) -> Work {
        let Self { weights, dweights, dscores, .. } = *self;
        Work::over([weights, dweights, dscores])
    }
}
