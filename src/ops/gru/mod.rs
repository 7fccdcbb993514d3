//! A GRU's gates.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work};

/// A GRU's gates, from its projections `input` and `hidden`, `[B,3H]` in PyTorch's order (r, z, n).
/// `gates` `[B,4H]` gets r, z, n and `hidden`'s last third. Where the u32 `[B]` `mask` is 0,
/// `next` is `state` and `gates` is unspecified.
pub(crate) struct Gru<'a> {
    pub input: &'a Array,
    pub hidden: &'a Array,
    pub state: &'a Array,
    pub mask: Option<&'a Array>,
    pub gates: &'a Array,
    pub next: &'a Array,
}

impl Contract for Gru<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { input, hidden, state, mask, gates, next } = *self;
        list.void_if(next.is_empty());
        let dtype = list.activation_type(state);
        let len = state.len();
        list.reads(input, dtype, 3 * len);
        list.reads(hidden, dtype, 3 * len);
        list.reads(state, dtype, len);
        list.reads(mask, DType::U32, state.height());
        list.writes(gates, dtype, 4 * len);
        list.writes(next, dtype, len);
        Work::over([input, hidden, state, gates, next]).functions(input.len())
    }
}

/// `dstate` is the direct part only, not the part through `hidden`. It may be `dnext`.
pub(crate) struct GruGradient<'a> {
    pub gates: &'a Array,
    pub state: &'a Array,
    pub mask: Option<&'a Array>,
    pub dnext: &'a Array,
    pub dinput: &'a Array,
    pub dhidden: &'a Array,
    pub dstate: &'a Array,
}

impl Contract for GruGradient<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { gates, state, mask, dnext, dinput, dhidden, dstate } = *self;
        list.void_if(dnext.is_empty());
        let dtype = list.activation_type(state);
        let len = state.len();
        list.reads(gates, dtype, 4 * len);
        list.reads(state, dtype, len);
        list.reads(mask, DType::U32, state.height());
        list.writes(dinput, dtype, 3 * len);
        list.writes(dhidden, dtype, 3 * len);
        list.maps(dnext, dstate, dtype, len);
        Work::over([gates, state, dnext, dinput, dhidden, dstate])
    }
}
