//! A state and a cell, `[B,H]` each, and an input `[B,I]` to the next state and cell.

use super::projections::{Projections, row_mask};
use crate::error::require;
use crate::ops::Array;
use crate::ops::lstm::{LstmGradient, LstmMemory, LstmStep};
use crate::tape::{Backward, SlotId};
use crate::{Context, Parameters, Result, Value};

/// A long short-term memory, as `torch.nn.LSTMCell`. It is used as a [`GruCell`](crate::layers::GruCell) is.
///
/// An input `[B, inputs]`, and a state and a cell of `[B, hidden]` each, to the next state and cell.
///
/// ```
/// let mut parameters = Parameters::new();
/// let lstm = LstmCell::new(&mut parameters, "lstm", 4, 8)?;
#[doc = in_block!(parameters; x: [5, 2, 4])]
/// let projected = lstm.project(cx, x)?;
/// let mut memory = [cx.zeros(&[2, 8])?, cx.zeros(&[2, 8])?];
/// for input in cx.unstack(projected)? {
///     memory = lstm.step(cx, input, memory, None)?;
/// }
/// assert_eq!(memory[0].dims(), [2, 8]);
#[doc = end_block!()]
/// ```
#[derive(Clone, Copy, Debug)]
pub struct LstmCell(Projections<4>);

impl LstmCell {
    /// Declares `{name}.weight_ih`, `.weight_hh`, `.bias_ih` and `.bias_hh`.
    pub fn new(parameters: &mut Parameters, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::with_suffix(parameters, name, "", inputs, hidden)
    }

    /// Adds `suffix` to those names: `_l0` and `_l0_reverse` give a `torch.nn.LSTM`'s.
    pub fn with_suffix(
        parameters: &mut Parameters,
        name: &str,
        suffix: &str,
        inputs: usize,
        hidden: usize,
    ) -> Result<Self> {
        Projections::new(parameters, [name, suffix], inputs, hidden).map(Self)
    }

    /// `[.., I]` to the `[.., 4H]` that [`Self::step`] takes.
    pub fn project(&self, cx: &mut Context, x: Value) -> Result<Value> {
        self.0.input.forward(cx, x)
    }

    /// The next state and cell. Rows whose id in `mask`, `[B]`, is 0 are padding, and keep both.
    pub fn step(
        &self,
        cx: &mut Context,
        projected: Value,
        [state, cell]: [Value; 2],
        mask: Option<Value>,
    ) -> Result<[Value; 2]> {
        let input = cx.activation(projected)?;
        let state = cx.activation(state)?;
        let cell = cx.activation(cell)?;
        let [rows, _] = state.array.shape("an LSTM's state")?;
        let hidden = self.0.hidden.forward(cx, state.clone())?;
        require!(
            input.dims() == hidden.dims() && cell.dims() == state.dims(),
            "an LSTM's projected input and cell must be {:?} and {:?}, not {:?} and {:?}",
            hidden.dims(),
            state.dims(),
            input.dims(),
            cell.dims()
        );
        let mask = row_mask(mask, rows, "an LSTM's mask")?;
        // Only a masked row's state has a gradient that does not pass through `hidden`.
        let slots = [input.slot, hidden.slot, state.slot.filter(|_| mask.is_some()), cell.slot];
        cx.layer("lstm gates", Some(self.0.hidden.weight));
        let gates = cx.backend.reuse(&hidden.array)?;
        let cell = cell.array;
        let next = cx.backend.empty_like(&cell)?;
        let next_cell = cx.backend.empty_like(&cell)?;
        cx.backend.run(LstmStep {
            of: LstmMemory { gates: &gates, cell: &cell, mask: mask.as_ref() },
            input: &input.array,
            hidden: &hidden.array,
            state: &state.array,
            next: &next,
            next_cell: &next_cell,
        })?;
        let tracked = slots.iter().any(Option::is_some);
        let outputs = [next, next_cell].map(|array| cx.output(array, tracked));
        if tracked {
            let results = outputs.each_ref().map(|output| output.slot);
            let saved = Saved { slots, results, gates, cell, mask };
            cx.record(move |b| saved.backward(b));
        }
        Ok(outputs)
    }
}

/// What the backward needs.
struct Saved {
    /// Of the two projections, the state and the cell.
    slots: [Option<SlotId>; 4],
    /// Of the next state and cell.
    results: [Option<SlotId>; 2],
    gates: Array,
    cell: Array,
    mask: Option<Array>,
}

impl Saved {
    fn backward(self, b: &mut Backward) -> Result<()> {
        let Self { slots, results, gates, cell, mask } = self;
        let backend = b.backend;
        let dnext = b.take(results[0])?;
        let dnext_cell = b.take(results[1])?;
        if dnext.is_none() && dnext_cell.is_none() {
            return Ok(());
        }
        let or_zeros =
            |given: Option<Array>| given.map_or_else(|| backend.zeros(cell.dims(), cell.dtype()), Ok);
        let dnext = or_zeros(dnext)?;
        let dnext_cell = or_zeros(dnext_cell)?;
        let dgates = backend.reuse(&gates)?;
        let dstate = backend.reuse(&dnext)?;
        let dcell = backend.reuse(&dnext_cell)?;
        backend.run(LstmGradient {
            of: LstmMemory { gates: &gates, cell: &cell, mask: mask.as_ref() },
            dnext: &dnext,
            dnext_cell: &dnext_cell,
            dgates: &dgates,
            dstate: &dstate,
            dcell: &dcell,
        })?;
        drop((gates, dnext, dnext_cell));
        let terms = [dgates.clone(), dgates, dstate, dcell];
        slots.into_iter().zip(terms).try_for_each(|(slot, term)| b.add(slot, term))
    }
}
