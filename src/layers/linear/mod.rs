//! `[.., inputs]` to `[.., outputs]`.

mod adapter;
mod forward;

use crate::backend::Padding;
use crate::error::require;
use crate::ops::column_sum::ColumnSum;
use crate::ops::{Array, Backend};
use crate::params::{Init, Parameter, Usage};
use crate::tape::{Backward, SlotId};
use crate::{Context, Parameters, Result, Value};

/// `x Wᵀ + b`, as `torch.nn.Linear`.
///
/// `[.., inputs]` to `[.., outputs]`. [`Lora`](crate::Lora) can adapt it, and its weight can be quantised and offloaded.
///
/// ```
/// let mut parameters = Parameters::new();
/// let linear = Linear::new(&mut parameters, "fc", 4, 2)?;
#[doc = in_block!(parameters; x: [3, 4])]
/// let y = linear.forward(cx, x)?;
/// assert_eq!(y.dims(), [3, 2]);
#[doc = end_block!()]
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub(crate) weight: Parameter,
    pub(crate) bias: Option<Parameter>,
}

impl Linear {
    /// Declares `{name}.weight`, `[outputs, inputs]`, and `{name}.bias`.
    pub fn new(parameters: &mut Parameters, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        let layer = Self::without_bias(parameters, name, inputs, outputs)?;
        let bias = parameters.weight(format!("{name}.bias"), &[outputs], Init::for_fan(inputs))?;
        Ok(Self { bias: Some(bias), ..layer })
    }

    /// Declares `{name}.weight` alone. With an embedding's name, this ties the two.
    pub fn without_bias(
        parameters: &mut Parameters,
        name: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        let init = Init::for_fan(inputs);
        let weight = parameters.matrix(format!("{name}.weight"), &[outputs, inputs], init, Usage::Product)?;
        parameters.add_linear(weight);
        Ok(Self { weight, bias: None })
    }

    /// If the layer has a LoRA adapter: the product that is still to be added to its output, and that one's input.
    pub(super) fn low_rank(&self, cx: &mut Context, x: Value) -> Result<Option<(Self, Value)>> {
        let Some(adapter) = cx.session.store.parameters[self.weight].adapter else { return Ok(None) };
        let x = cx.dropout(x, adapter.dropout)?;
        cx.layer("lora", Some(self.weight));
        let down = Self { weight: adapter.down, bias: None };
        let hidden = down.declare(cx, &x, None)?;
        down.compute(cx, &x, &hidden, false)?;
        let hidden = cx.scaled(hidden, adapter.scale)?;
        Ok(Some((Self { weight: adapter.up, bias: None }, hidden)))
    }

    /// Writes `x Wᵀ + b` to what [`Self::declare`] gave, or adds it.
    fn compute(&self, cx: &Context, x: &Value, y: &Value, accumulate: bool) -> Result<()> {
        let bias = self.bias.map(|bias| cx.parameter(bias));
        cx.matrix(self.weight).skipping(cx.padding_of(x)).project_into(&x.array, bias, &y.array, accumulate)
    }

    /// Records the backward of `x Wᵀ + b`, or of that added in place `onto` another value, and gives room for it.
    fn declare(&self, cx: &mut Context, x: &Value, onto: Option<Value>) -> Result<Value> {
        let padding = cx.padding_of(x);
        let addend = onto.as_ref().and_then(|onto| onto.slot);
        let y = match onto {
            Some(Value { array, .. }) => array,
            None => cx.matrix(self.weight).room(&x.array)?,
        };
        let trained = self.is_trained(cx);
        let y = cx.output(y, trained || x.slot.is_some() || addend.is_some());
        if y.slot.is_some() {
            let saved = Saved {
                layer: *self,
                input: x.slot,
                addend,
                output: y.slot,
                padding,
                x: trained.then(|| x.saved()),
            };
            cx.expect(self.weight, self.bias);
            cx.record(move |b| saved.backward(b));
        }
        Ok(y)
    }

    pub(super) fn is_trained(&self, cx: &Context) -> bool {
        cx.trains([self.weight].into_iter().chain(self.bias))
    }

    /// `x` in the block's type, if it has the layer's width.
    pub(super) fn input(&self, cx: &mut Context, x: Value) -> Result<Value> {
        cx.session.store.parameters.check_owns([self.weight].into_iter().chain(self.bias))?;
        let declared = &cx.session.store.parameters[self.weight];
        require!(
            x.dims().last() == declared.dims.last(),
            "`{}` has shape {:?}, so it cannot take an input of shape {:?}",
            declared.name,
            declared.dims,
            x.dims()
        );
        cx.activation(x)
    }

    /// Takes one use's part in the weight's gradient, now or with later uses. `x` gives its input, if the layer is
    /// trained.
    fn defer_gradients(
        self,
        b: &mut Backward,
        x: Option<impl FnOnce(&Backend) -> Result<Array>>,
        dy: Option<Array>,
        padding: Option<Padding>,
    ) -> Result<()> {
        let terms = match x.zip(dy) {
            Some((x, dy)) => Some([x(b.backend)?, dy]),
            None => None,
        };
        let own_rows = terms.as_ref().map(|[x, _]| x.height());
        match b.defer((self.weight, self.bias), terms)? {
            Some([x, dy]) => self.add_gradients(b, &x, &dy, padding.filter(|_| own_rows == Some(x.height()))),
            None => Ok(()),
        }
    }

    pub(super) fn add_gradients(
        &self,
        b: &Backward,
        x: &Array,
        dy: &Array,
        padding: Option<Padding>,
    ) -> Result<()> {
        b.matrix(self.weight).skipping(padding).add_gradient(x, dy)?;
        match self.bias.map_or(Ok(None), |bias| b.session.store.gradient(bias))? {
            Some(out) => b.backend.run(ColumnSum { x: dy, out: &out }),
            None => Ok(()),
        }
    }
}

/// What the backward needs.
struct Saved<Input> {
    layer: Linear,
    input: Option<SlotId>,
    /// What the product was added to.
    addend: Option<SlotId>,
    output: Option<SlotId>,
    padding: Option<Padding>,
    /// Gives the input, if the layer is trained.
    x: Option<Input>,
}

impl<Input: FnOnce(&Backend) -> Result<Array>> Saved<Input> {
    /// It runs even with no gradient, since the last use of the layer must take the deferred products.
    fn backward(self, b: &mut Backward) -> Result<()> {
        let Self { layer, input, addend, output, padding, x } = self;
        let dy = b.take(output)?;
        if let Some(dy) = &dy {
            let matrix = b.matrix(layer.weight).skipping(padding.clone());
            b.write(input, |dx, accumulate| matrix.project_back(dy, dx, accumulate))?;
            b.add(addend, dy.clone())?;
        }
        layer.defer_gradients(b, x, dy, padding)
    }
}
