//! `[.., inputs]` to `[.., outputs]`.

use crate::autograd::{Backward, Init, Parameter};
use crate::error::require;
use crate::ops::column_sum::ColumnSum;
use crate::ops::matmul::Gemm;
use crate::ops::{Array, Backend};
use crate::{Context, Parameters, Result, Value};

/// `x Wᵀ + b`, as `torch.nn.Linear`.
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
        let (layer, x) = (*self, self.input(cx, x)?);
        let y = project(
            cx.backend,
            &x.array,
            &cx.operand(self.weight)?,
            self.bias.map(|bias| cx.parameter(bias)),
        )?;
        let (trained, input) = (self.is_trained(cx), x.slot);
        let y = cx.output(y, trained || input.is_some());
        let Some(output) = y.slot else { return Ok(y) };
        let saved = trained.then(|| x.saved());
        cx.expect(self.weight, self.bias);
        cx.record(move |b| {
            let (backend, dy) = (b.backend, b.take(Some(output))?);
            if let Some((dy, _)) = dy.as_ref().zip(input) {
                let weight = b.operand(layer.weight, dy.dtype())?;
                b.write(input, |out, accumulate| {
                    backend.run(Gemm { a: dy.matrix(), b: weight.matrix(), bias: None, out, accumulate })
                })?;
            }
            let terms = saved.zip(dy).map(|(saved, dy)| saved(backend).map(|x| [x, dy])).transpose()?;
            b.defer((layer.weight, layer.bias), terms)?
                .map_or(Ok(()), |[x, dy]| layer.add_gradients(b, &x, &dy))
        });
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

pub(super) fn project(backend: &Backend, x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
    let out = backend.empty(&[&x.dims()[..x.dims().len() - 1], &[weight.height()]].concat(), x.dtype())?;
    backend.run(Gemm { a: x.matrix(), b: weight.matrix().t(), bias, out: &out, accumulate: false })?;
    Ok(out)
}
