//! A query `[B,A]`, keys `[S,B,A]` and values `[S,B,V]` to a context `[B,V]`.

use candle_core::DType;

use super::{Linear, check_ids};
use crate::error::require;
use crate::ops::Array;
use crate::ops::attention::{Attend, AttendGradient, Attention};
use crate::ops::column_sum::ColumnSum;
use crate::{Context, Parameters, Result, Value};

/// Bahdanau's attention: the values, weighted by the softmax of `score(tanh(keys + query))`.
///
/// Only the `[B,S]` weights are kept for backward.
#[derive(Clone, Copy, Debug)]
pub struct AdditiveAttention {
    score: Linear,
}

impl AdditiveAttention {
    /// Declares `{name}.weight`, `[1, width]`, and `{name}.bias`, which a softmax cannot see.
    pub fn new(parameters: &mut Parameters, name: &str, width: usize) -> Result<Self> {
        Ok(Self { score: Linear::new(parameters, name, width, 1)? })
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
        let (score, query) = (self.score, self.score.input(cx, query)?);
        let (keys, values) = (cx.activation(keys)?, cx.activation(values)?);
        let ([rows, inner], [steps, _, width]) =
            (query.array.shape("a query")?, values.array.shape("attention's values")?);
        require!(
            steps > 0 && width > 0 && keys.dims() == [steps, rows, inner] && values.dims()[1] == rows,
            "attention takes [B,A], [S,B,A] and [S,B,V], not {:?}, {:?} and {:?}",
            query.dims(),
            keys.dims(),
            values.dims()
        );
        check_ids(&mask, &[steps, rows], "attention's mask")?;
        let slots = [query.slot, keys.slot, values.slot];
        let weights = cx.backend.empty(&[rows, steps], DType::F32)?;
        let arrays =
            [query.array, keys.array, values.array, cx.parameter(score.weight).clone(), mask.array, weights];
        let context = cx.backend.empty(&[rows, width], cx.dtype())?;
        cx.backend.run(Attend { of: borrow(&arrays), context: &context })?;

        Ok(cx.result(
            context,
            slots.iter().any(Option::is_some) || score.is_trained(cx),
            move |b, dcontext| {
                let (dquery, dscore) =
                    (b.backend.empty_like(&arrays[0])?, b.backend.empty(&[rows, inner], DType::F32)?);
                let dkeys = slots[1].map(|slot| b.wide_accumulator(slot)).transpose()?;
                // Where the keys are also the values, the kernel must still get two separate sums.
                let dvalues = if slots[2] == slots[1] {
                    slots[2].map(|_| b.backend.zeros(arrays[2].dims(), DType::F32)).transpose()?
                } else {
                    slots[2].map(|slot| b.wide_accumulator(slot)).transpose()?
                };
                b.backend.run(AttendGradient {
                    of: borrow(&arrays),
                    dcontext: &dcontext,
                    dquery: &dquery,
                    dscore: &dscore,
                    dkeys: dkeys.as_ref(),
                    dvalues: dvalues.as_ref(),
                })?;
                if let Some((sum, term)) = dkeys.zip(dvalues).filter(|_| slots[2] == slots[1]) {
                    b.backend.add_into(&sum, &term)?;
                }
                if let Some(out) = &b.session.store.gradient(score.weight)? {
                    b.backend.run(ColumnSum { x: &dscore, out })?;
                }
                // The bias's gradient is exactly zero, but it must have one for weight decay to reach it.
                score.bias.map(|bias| b.session.store.gradient(bias)).transpose()?;
                b.add(slots[0], dquery)
            },
        ))
    }
}

fn borrow([query, keys, values, score, mask, weights]: &[Array; 6]) -> Attention<'_> {
    Attention { query, keys, values, score, mask, weights }
}
