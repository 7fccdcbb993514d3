//! A query `[B,A]`, keys `[S,B,A]` and values `[S,B,V]` to a context `[B,V]`.

use candle_core::DType;

use crate::error::require;
use crate::layers::{Linear, check_ids};
use crate::ops::Array;
use crate::ops::attention::{Attend, AttendGradient, Attention};
use crate::ops::column_sum::ColumnSum;
use crate::params::Init;
use crate::tape::{Backward, SlotId};
use crate::{Context, Parameters, Result, Value};

/// Bahdanau's attention: the values, weighted by the softmax of `score(tanh(keys + query))`.
///
/// A query `[B,A]`, keys `[S,B,A]`, values `[S,B,V]` and a u32 mask `[S,B]` to a context `[B,V]`.
///
/// ```
/// let mut parameters = Parameters::new();
/// let attention = AdditiveAttention::new(&mut parameters, "score", 4)?;
#[doc = in_block!(parameters; query: [2, 4], keys: [5, 2, 4], values: [5, 2, 6], mask: u32 [5, 2])]
/// let context = attention.forward(cx, query, keys, values, mask)?;
/// assert_eq!(context.dims(), [2, 6]);
#[doc = end_block!()]
/// ```
///
/// Only the `[B,S]` weights are kept for backward.
#[derive(Clone, Copy, Debug)]
pub struct AdditiveAttention {
    score: Linear,
}

impl AdditiveAttention {
    /// Declares `{name}.weight`, `[1, width]`, and `{name}.bias`, which a softmax cannot see.
    pub fn new(parameters: &mut Parameters, name: &str, width: usize) -> Result<Self> {
        let init = Init::for_fan(width);
        let weight = parameters.weight(format!("{name}.weight"), &[1, width], init)?;
        Ok(Self {
            score: Linear { weight, bias: Some(parameters.weight(format!("{name}.bias"), &[1], init)?) },
        })
    }

    /// Positions whose id in `mask`, `[S,B]`, is 0 get no weight. A row with no others gives zeros.
    pub fn forward(
        &self,
        cx: &mut Context,
        query: Value,
        keys: Value,
        values: Value,
        mask: Value,
    ) -> Result<Value> {
        cx.layer("attention", Some(self.score.weight));
        let score = self.score;
        let query = self.score.input(cx, query)?;
        let keys = cx.activation(keys)?;
        let values = cx.activation(values)?;
        let [rows, inner] = query.array.shape("a query")?;
        let [steps, _, width] = values.array.shape("attention's values")?;
        require!(
            steps > 0 && width > 0 && keys.dims() == [steps, rows, inner] && values.dims()[1] == rows,
            "attention takes [B,A], [S,B,A] and [S,B,V], not {:?}, {:?} and {:?}",
            query.dims(),
            keys.dims(),
            values.dims()
        );
        check_ids(&mask, &[steps, rows], "attention's mask")?;
        let slots = [query.slot, keys.slot, values.slot];
        let saved = Saved {
            layer: score,
            slots,
            weights: cx.backend.empty(&[rows, steps], DType::F32)?,
            query: query.array,
            keys: keys.array,
            values: values.array,
            score: cx.parameter(score.weight).clone(),
            mask: mask.array,
        };
        let context = cx.backend.empty(&[rows, width], cx.dtype())?;
        cx.backend.run(Attend { of: saved.attention(), context: &context })?;
        let tracked = slots.iter().any(Option::is_some) || score.is_trained(cx);
        Ok(cx.result(context, tracked, move |b, dcontext| saved.backward(b, dcontext)))
    }
}

/// What the backward needs.
struct Saved {
    layer: Linear,
    /// Of the query, the keys and the values.
    slots: [Option<SlotId>; 3],
    query: Array,
    keys: Array,
    values: Array,
    score: Array,
    mask: Array,
    weights: Array,
}

impl Saved {
    fn attention(&self) -> Attention<'_> {
        let Self { query, keys, values, score, mask, weights, .. } = self;
        Attention { query, keys, values, score, mask, weights }
    }

    fn backward(self, b: &mut Backward, dcontext: Array) -> Result<()> {
        let [query_slot, keys_slot, values_slot] = self.slots;
        let dquery = b.backend.empty_like(&self.query)?;
        let dscore = b.backend.empty(self.query.dims(), DType::F32)?;
        let dkeys = keys_slot.map(|slot| b.wide_accumulator(slot)).transpose()?;
        // Where the keys are also the values, the kernel must still get two separate sums.
        let keys_are_values = values_slot == keys_slot;
        let dvalues = match values_slot {
            None => None,
            Some(_) if keys_are_values => Some(b.backend.zeros(self.values.dims(), DType::F32)?),
            Some(slot) => Some(b.wide_accumulator(slot)?),
        };
        b.backend.run(AttendGradient {
            of: self.attention(),
            dcontext: &dcontext,
            dquery: &dquery,
            dscore: &dscore,
            dkeys: dkeys.as_ref(),
            dvalues: dvalues.as_ref(),
        })?;
        if let Some((sum, term)) = dkeys.zip(dvalues).filter(|_| keys_are_values) {
            b.backend.add_into(&sum, &term)?;
        }
        if let Some(out) = &b.session.store.gradient(self.layer.weight)? {
            b.backend.run(ColumnSum { x: &dscore, out })?;
        }
        // The bias's gradient is exactly zero, but it must have one for weight decay to reach it.
        if let Some(bias) = self.layer.bias {
            b.session.store.gradient(bias)?;
        }
        b.add(query_slot, dquery)
    }
}
