//! A state `[B,H]` and an input `[B,I]` to the next state.

use super::projections::{Projections, row_mask};
use crate::error::require;
use crate::ops::Array;
use crate::ops::gru::{Gru, GruGradient};
use crate::tape::{Backward, SlotId};
use crate::{Context, Parameters, Result, Value};

/// A gated recurrent unit, as `torch.nn.GRUCell`.
///
/// An input `[B, inputs]` and a state `[B, hidden]` to the next state.
///
/// ```
/// let mut parameters = Parameters::new();
/// let gru = GruCell::new(&mut parameters, "gru", 4, 8)?;
#[doc = in_block!(parameters; x: [5, 2, 4])]
/// let projected = gru.project(cx, x)?;
/// let mut state = cx.zeros(&[2, 8])?;
/// for input in cx.unstack(projected)? {
///     state = gru.step(cx, input, state, None)?;
/// }
/// assert_eq!(state.dims(), [2, 8]);
#[doc = end_block!()]
/// ```
///
/// [`Self::project`] is apart from [`Self::step`] so that inputs known in advance go through one
/// large product. Weight gradients are batched over a block's steps without any such help.
#[derive(Clone, Copy, Debug)]
pub struct GruCell(Projections<3>);

impl GruCell {
    /// Declares `{name}.weight_ih`, `.weight_hh`, `.bias_ih` and `.bias_hh`.
    pub fn new(parameters: &mut Parameters, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::with_suffix(parameters, name, "", inputs, hidden)
    }

    /// Adds `suffix` to those names: `_l0` and `_l0_reverse` give a `torch.nn.GRU`'s.
    pub fn with_suffix(
        parameters: &mut Parameters,
        name: &str,
        suffix: &str,
        inputs: usize,
        hidden: usize,
    ) -> Result<Self> {
        Projections::new(parameters, [name, suffix], inputs, hidden).map(Self)
    }

    /// `[.., I]` to the `[.., 3H]` that [`Self::step`] takes.
    pub fn project(&self, cx: &mut Context, x: Value) -> Result<Value> {
        self.0.input.forward(cx, x)
    }

    /// The next state. Rows whose id in `mask`, `[B]`, is 0 are padding, and keep their state.
    pub fn step(
        &self,
        cx: &mut Context,
        projected: Value,
        state: Value,
        mask: Option<Value>,
    ) -> Result<Value> {
        let input = cx.activation(projected)?;
        let state = cx.activation(state)?;
        let [rows, width] = state.array.shape("a GRU's state")?;
        let hidden = self.0.hidden.forward(cx, state.clone())?;
        require!(
            input.dims() == hidden.dims(),
            "a GRU's projected input must be {:?}, not {:?}",
            hidden.dims(),
            input.dims()
        );
        let mask = row_mask(mask, rows, "a GRU's mask")?;
        cx.layer("gru gates", Some(self.0.hidden.weight));
        let gates = cx.backend.empty(&[rows, 4 * width], cx.dtype())?;
        let next = cx.backend.empty_like(&state.array)?;
        let slots = [input.slot, hidden.slot, state.slot];
        let state = state.array;
        cx.backend.run(Gru {
            input: &input.array,
            hidden: &hidden.array,
            state: &state,
            mask: mask.as_ref(),
            gates: &gates,
            next: &next,
        })?;
        let saved = Saved { slots, gates, state, mask };
        Ok(cx.result(next, slots.iter().any(Option::is_some), move |b, dnext| saved.backward(b, dnext)))
    }
}

/// What the backward needs.
struct Saved {
    /// Of the two projections and the state.
    slots: [Option<SlotId>; 3],
    gates: Array,
    state: Array,
    mask: Option<Array>,
}

impl Saved {
    fn backward(self, b: &mut Backward, dnext: Array) -> Result<()> {
        let Self { slots, gates, state, mask } = self;
        let projection = [state.height(), 3 * state.width()];
        let dinput = b.backend.empty(&projection, dnext.dtype())?;
        let dhidden = b.backend.empty(&projection, dnext.dtype())?;
        let dstate = b.backend.reuse(&dnext)?;
        b.backend.run(GruGradient {
            gates: &gates,
            state: &state,
            mask: mask.as_ref(),
            dnext: &dnext,
            dinput: &dinput,
            dhidden: &dhidden,
            dstate: &dstate,
        })?;
        drop((gates, dnext));
        slots.into_iter().zip([dinput, dhidden, dstate]).try_for_each(|(slot, term)| b.add(slot, term))
    }
}
