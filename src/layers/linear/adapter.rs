//! Two short cuts for a linear layer's LoRA adapter. Without one, its halves are two more linear layers.

use super::Linear;
use crate::backend::Padding;
use crate::ops::low_rank::LowRank;
use crate::ops::scale::Scale;
use crate::ops::{Array, Backend};
use crate::params::{Adapter, Parameter};
use crate::tape::{Backward, SlotId};
use crate::{Context, Result, Value};

/// The layer's adapter, if each half is one slab.
fn in_single_slabs(layer: Linear, cx: &Context) -> Option<Adapter> {
    let store = cx.session.store;
    let adapter = store.parameters[layer.weight].adapter?;
    [adapter.down, adapter.up].iter().all(|&half| store.weight(half).slabs().len() == 1).then_some(adapter)
}

/// An adapter whose second product is further depth of the layer's own, in each direction. That spares a pass over
/// the result, and a rounding.
#[derive(Clone, Copy)]
pub(super) struct FoldedAdapter {
    layer: Linear,
    adapter: Adapter,
}

impl FoldedAdapter {
    /// Dropout would come between the two gradients, and generation has products of its own.
    pub(super) fn of(layer: Linear, cx: &Context) -> Option<Self> {
        let adapter = in_single_slabs(layer, cx).filter(|_| !cx.session.is_decoding.get())?;
        (adapter.dropout == 0.0 || !cx.is_training()).then_some(Self { layer, adapter })
    }

    /// The whole layer, whose row in a trace is `own_row`.
    pub(super) fn forward(self, cx: &mut Context, x: Value, own_row: Option<usize>) -> Result<Value> {
        let Self { layer, adapter: Adapter { down, up, scale, .. } } = self;
        let padding = cx.padding_of(&x);
        let own = cx.matrix(layer.weight).skipping(padding.clone());
        cx.gives(&own.output_dims(&x.array), x.dtype());
        let row = cx.layer("lora", Some(layer.weight));
        let hidden = cx.matrix(down).skipping(padding.clone()).project(&x.array, None)?;
        cx.backend.run(Scale { factor: scale, x: &hidden, y: &hidden })?;
        cx.gives(hidden.dims(), hidden.dtype());
        cx.session.enter(own_row);
        let y = own
            .adding(&hidden, &cx.matrix(up))?
            .project(&x.array, layer.bias.map(|bias| cx.parameter(bias)))?;
        cx.session.enter(row);

        let input = x.slot;
        let y = cx.output(y, layer.is_trained(cx) || cx.trains([down, up]) || input.is_some());
        let output @ Some(_) = y.slot else { return Ok(y) };
        let [down, up] = [down, up].map(|weight| Linear { weight, bias: None });
        let [own_x, x] = [layer, down].map(|reader| reader.is_trained(cx).then(|| x.saved()));
        let hidden = up.is_trained(cx).then_some(move |_: &Backend| Ok(hidden));
        [layer, down, up].iter().for_each(|each| cx.expect(each.weight, each.bias));
        cx.record(move |b| {
            let dy = b.take(output)?;
            let dhidden = dy.as_ref().map(|dy| self.hidden_gradient(b, dy, padding.clone())).transpose()?;
            up.defer_gradients(b, hidden, dy.clone(), padding.clone())?;
            down.defer_gradients(b, x, dhidden.clone(), padding.clone())?;
            b.session.enter(own_row);
            if let Some((dy, dhidden)) = dy.as_ref().zip(dhidden) {
                let own = b
                    .matrix(layer.weight)
                    .skipping(padding.clone())
                    .adding(&dhidden, &b.matrix(down.weight))?;
                b.write(input, |dx, accumulate| own.project_back(dy, dx, accumulate))?;
            }
            layer.defer_gradients(b, own_x, dy, padding)
        });
        Ok(y)
    }

    /// Of the first product's result.
    fn hidden_gradient(self, b: &Backward, dy: &Array, padding: Option<Padding>) -> Result<Array> {
        let Adapter { down, up, scale, .. } = self.adapter;
        let dhidden = b.backend.empty(&b.matrix(down).output_dims(dy), dy.dtype())?;
        b.matrix(up).skipping(padding).project_back(dy, &dhidden, false)?;
        b.backend.run(Scale { factor: scale, x: &dhidden, y: &dhidden })?;
        Ok(dhidden)
    }
}

/// An adapter whose two products are one launch on a GPU, in each direction. That spares two casts, a scaling and a
/// product.
#[derive(Clone, Copy)]
pub(super) struct FusedAdapter {
    /// The weight that it adapts.
    of: Parameter,
    adapter: Adapter,
}

impl FusedAdapter {
    pub(super) fn of(layer: Linear, cx: &Context) -> Option<Self> {
        let adapter = in_single_slabs(layer, cx).filter(|_| cx.backend.has_host())?;
        (cx.matrix(adapter.down).outputs() <= LowRank::MOST_RANK)
            .then_some(Self { of: layer.weight, adapter })
    }

    /// Writes the adapter's change to `y`, which the layer's own product is still to be added to.
    pub(super) fn write_to(self, cx: &mut Context, x: Value, y: Value) -> Result<Value> {
        let Adapter { down, up, scale, dropout } = self.adapter;
        let x = cx.dropout(x, dropout)?;
        cx.layer("lora", Some(self.of));
        let [first, second] = &[cx.matrix(down).whole()?, cx.matrix(up).whole()?];
        let hidden = cx.backend.empty(&[x.array.height(), first.height()], x.dtype())?;
        // It is a mere shape if nothing will read it.
        let out = Some(&y.array).filter(|y| cx.backend.owns(y));
        let (transposed, accumulate) = (true, false);
        cx.backend.run(LowRank {
            x: &x.array,
            first,
            second,
            transposed,
            scale,
            hidden: &hidden,
            out,
            accumulate,
        })?;

        let [input, addend] = [x.slot, y.slot];
        let y = cx.output(y.array, cx.trains([down, up]) || input.is_some() || addend.is_some());
        let output @ Some(_) = y.slot else { return Ok(y) };
        let x = cx.trains([down]).then(|| x.saved());
        let hidden = cx.trains([up]).then_some(move |_: &Backend| Ok(hidden));
        cx.expect(down, None);
        cx.expect(up, None);
        cx.record(move |b| {
            let dy = b.take(output)?;
            let dhidden = dy.as_ref().map(|dy| self.project_back(b, dy, input)).transpose()?;
            dy.clone().map_or(Ok(()), |dy| b.add(addend, dy))?;
            Linear { weight: up, bias: None }.defer_gradients(b, hidden, dy, None)?;
            Linear { weight: down, bias: None }.defer_gradients(b, x, dhidden, None)
        });
        Ok(y)
    }

    /// Adds to the `input`'s gradient, and gives that of the first product's result.
    fn project_back(self, b: &mut Backward, dy: &Array, input: Option<SlotId>) -> Result<Array> {
        let Adapter { down, up, scale, .. } = self.adapter;
        let backend = b.backend;
        let [first, second] = &[b.matrix(up).whole()?, b.matrix(down).whole()?];
        let hidden = &backend.empty(&[dy.height(), first.width()], dy.dtype())?;
        let run = |out: Option<&Array>, accumulate| {
            backend.run(LowRank { x: dy, first, second, transposed: false, scale, hidden, out, accumulate })
        };
        match input {
            Some(_) => b.write(input, |dx, accumulate| run(Some(dx), accumulate))?,
            None => run(None, false)?,
        }
        Ok(hidden.clone())
    }
}
