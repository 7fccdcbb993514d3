//! Additive attention. The `[S,B,A]` features are never stored: the backward computes them again.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// Additive attention: `weights = softmax over s of score · tanh(keys[s] + query)`, left at zero
/// where `mask` is 0, and for a row that is all masked.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    /// `[B,A]`
    pub query: &'a Array,
    /// `[S,B,A]`
    pub keys: &'a Array,
    /// `[S,B,V]`
    pub values: &'a Array,
    /// f32, `A` elements.
    pub score: &'a Array,
    /// u32 `[S,B]`
    pub mask: &'a Array,
    /// f32 `[B,S]`: written by the forward and read by the backward.
    pub weights: &'a Array,
}

impl<'a> Attention<'a> {
    /// Lists all but the weights, and gives the activations' type.
    fn operands(self, list: &mut Operands<'a>) -> DType {
        let [steps, rows, inner] = list.shape(self.keys);
        list.require(self.query.dims() == [rows, inner] && self.weights.dims() == [rows, steps]);
        list.require(self.values.dims() == [steps, rows, self.values.width()]);
        let dtype = list.activation_type(self.query);
        for input in [self.query, self.keys, self.values] {
            list.reads(input, dtype, input.len());
        }
        list.reads(self.score, DType::F32, inner);
        list.reads(self.mask, DType::U32, self.weights.len());
        dtype
    }

    /// The elements of the context.
    fn context_len(self) -> usize {
        self.query.height().saturating_mul(self.values.width())
    }
}

/// `context` `[B,V]` is the weighted sum of the values.
pub(crate) struct Attend<'a> {
    pub of: Attention<'a>,
    pub context: &'a Array,
}

impl Contract for Attend<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, context } = *self;
        list.void_if(of.query.is_empty());
        let dtype = of.operands(list);
        list.writes(of.weights, DType::F32, of.mask.len());
        list.writes(context, dtype, of.context_len());
        Work::over([of.keys, of.values]).functions(of.keys.len())
    }
}

/// Adds to the f32 `dkeys` and `dvalues`. Writes `dquery`, and to the f32 `[B,A]` `dscore` each row's share.
pub(crate) struct AttendGradient<'a> {
    pub of: Attention<'a>,
    pub dcontext: &'a Array,
    pub dquery: &'a Array,
    pub dscore: &'a Array,
    pub dkeys: Option<&'a Array>,
    pub dvalues: Option<&'a Array>,
}

impl Contract for AttendGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, dcontext, dquery, dscore, dkeys, dvalues } = *self;
        list.void_if(of.query.is_empty());
        let dtype = of.operands(list);
        list.reads(of.weights, DType::F32, of.mask.len());
        list.reads(dcontext, dtype, of.context_len());
        list.writes(dquery, dtype, of.query.len());
        list.writes(dscore, DType::F32, of.query.len());
        list.writes(dkeys, DType::F32, of.keys.len());
        list.writes(dvalues, DType::F32, of.values.len());
        let sums = dkeys.into_iter().chain(dvalues).flat_map(|sum| [sum, sum]);
        Work::over([of.keys, of.values].into_iter().chain(sums)).functions(of.keys.len())
    }
}
