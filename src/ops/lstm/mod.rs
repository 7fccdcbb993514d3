//! An LSTM's gates.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// What both directions of an LSTM step touch.
#[derive(Clone, Copy)]
pub(crate) struct LstmMemory<'a> {
    /// `[B,4H]` in PyTorch's order (i, f, g, o), activated: written by the forward and read by the backward.
    pub gates: &'a Array,
    /// `[B,H]`, before the step.
    pub cell: &'a Array,
    /// u32 `[B]`. Where it is 0, the state and the cell stay as they are and `gates` is unspecified.
    pub mask: Option<&'a Array>,
}

/// An LSTM step, from its projections `input` and `hidden`, `[B,4H]`. The gates may be `hidden`.
pub(crate) struct LstmStep<'a> {
    pub of: LstmMemory<'a>,
    pub input: &'a Array,
    pub hidden: &'a Array,
    pub state: &'a Array,
    pub next: &'a Array,
    pub next_cell: &'a Array,
}

impl Contract for LstmStep<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, input, hidden, state, next, next_cell } = *self;
        list.void_if(next.is_empty());
        let dtype = list.activation_type(of.cell);
        let len = of.cell.len();
        list.reads(of.cell, dtype, len);
        list.reads(of.mask, DType::U32, of.cell.height());
        list.reads(input, dtype, 4 * len);
        list.maps(hidden, of.gates, dtype, 4 * len);
        list.reads(state, dtype, len);
        list.writes(next, dtype, len);
        list.writes(next_cell, dtype, len);
        Work::over([of.gates, of.cell, input, hidden, next, next_cell]).functions(5 * next.len())
    }
}

/// `dgates` is the gradient of both projections, and `dstate` the direct part only. They may be the
/// gates and `dnext`, and `dcell` may be `dnext_cell`.
pub(crate) struct LstmGradient<'a> {
    pub of: LstmMemory<'a>,
    pub dnext: &'a Array,
    pub dnext_cell: &'a Array,
    pub dgates: &'a Array,
    pub dstate: &'a Array,
    pub dcell: &'a Array,
}

impl Contract for LstmGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { of, dnext, dnext_cell, dgates, dstate, dcell } = *self;
        list.void_if(dnext.is_empty());
        let dtype = list.activation_type(of.cell);
        let len = of.cell.len();
        list.reads(of.cell, dtype, len);
        list.reads(of.mask, DType::U32, of.cell.height());
        list.maps(of.gates, dgates, dtype, 4 * len);
        list.maps(dnext, dstate, dtype, len);
        list.maps(dnext_cell, dcell, dtype, len);
        Work::over([of.gates, of.cell, dnext, dnext_cell, dgates, dstate, dcell]).functions(dnext.len())
    }
}
