//! `[.., inputs]` to `[.., outputs]`.

use crate::autograd::{Backward, Init, Parameter, SlotId};
use crate::error::require;
use crate::ops::column_sum::ColumnSum;
use crate::ops::matmul::Gemm;
use crate::ops::{Array, Backend};
use crate::{Context, Parameters, Result, Value};

/// `x Wᵀ + b`, as `torch.nn.Linear`.
///
/// `[.., inputs]` to `[.., outputs]`.
///
/// ```
/// # mod example { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/common/doctest.rs")); }
/// # use example::*;
/// let mut parameters = Parameters::new();
/// let linear = Linear::new(&mut parameters, "fc", 4, 2)?;
/// # let inputs = [floats(&[3, 4])];
/// # run(parameters, inputs, move |cx, [x]| {
/// // In a block, with x: [3, 4]
/// let y = linear.forward(cx, x)?;
/// assert_eq!(y.dims(), [3, 2]);
/// # Ok(()) })?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub(super) weight: Parameter,
    pub(super) bias: Option<Parameter>,
}

impl Linear {
    /// Declares `{name}.weight`, `[outputs, inputs]`, and `{name}.bias`.
    pub fn new(parameters: &mut Parameters, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        Self::named(parameters, [format!("{name}.weight"), format!("{name}.bias")], [outputs, inputs], inputs)
    }

    /// Declares `{name}.weight` alone. With an embedding's name, this ties the two.
    pub fn without_bias(
        parameters: &mut Parameters,
        name: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        let weight =
            parameters.weight(format!("{name}.weight"), &[outputs, inputs], Init::for_fan(inputs))?;
        Ok(Self { weight, bias: None })
    }

    pub(super) fn named(
        parameters: &mut Parameters,
        [weight, bias]: [String; 2],
        dims: [usize; 2],
        fan: usize,
    ) -> Result<Self> {
        let weight = parameters.weight(weight, &dims, Init::for_fan(fan))?;
        Ok(Self { weight, bias: Some(parameters.weight(bias, &dims[..1], Init::for_fan(fan))?) })
    }

    /// Applies the layer to the last dimension of `x`.
    pub fn forward(&self, cx: &mut Context, x: Value) -> Result<Value> {
        cx.layer("linear", Some(self.weight));
        let x = self.input(cx, x)?;
        let bias = self.bias.map(|bias| cx.parameter(bias));
        let y = project(cx.backend, &x.array, &cx.operand(self.weight)?, bias)?;
        let trained = self.is_trained(cx);
        let y = cx.output(y, trained || x.slot.is_some());
        if y.slot.is_some() {
            let saved = Saved { layer: *self, input: x.slot, output: y.slot, x: trained.then(|| x.saved()) };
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

    pub(super) fn add_gradients(&self, b: &Backward, x: &Array, dy: &Array) -> Result<()> {
        if let Some(out) = &b.session.store.gradient(self.weight)? {
            b.backend.run(Gemm { a: dy.matrix().t(), b: x.matrix(), bias: None, out, accumulate: true })?;
        }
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
    output: Option<SlotId>,
    /// Gives the input, if the layer is trained.
    x: Option<Input>,
}

impl<Input: FnOnce(&Backend) -> Result<Array>> Saved<Input> {
    /// It runs even with no gradient, since the last use of the layer must take the deferred products.
    fn backward(self, b: &mut Backward) -> Result<()> {
        let Self { layer, input, output, x } = self;
        let backend = b.backend;
        let dy = b.take(output)?;
        if let Some(dy) = &dy
            && input.is_some()
        {
            let weight = b.operand(layer.weight, dy.dtype())?;
            b.write(input, |out, accumulate| {
                backend.run(Gemm { a: dy.matrix(), b: weight.matrix(), bias: None, out, accumulate })
            })?;
        }
        let terms = match x.zip(dy) {
            Some((x, dy)) => Some([x(backend)?, dy]),
            None => None,
        };
        match b.defer((layer.weight, layer.bias), terms)? {
            Some([x, dy]) => layer.add_gradients(b, &x, &dy),
            None => Ok(()),
        }
    }
}

pub(super) fn project(backend: &Backend, x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
    let out = backend.empty(&[&x.dims()[..x.dims().len() - 1], &[weight.height()]].concat(), x.dtype())?;
    backend.run(Gemm { a: x.matrix(), b: weight.matrix().t(), bias, out: &out, accumulate: false })?;
    Ok(out)
}
