//! `[N,H,W,inputs]` to `[N,H',W',outputs]`.

use crate::autograd::{Init, Parameter};
use crate::error::require;
use crate::ops::conv::{Conv, ConvInputGradient, ConvWeightGradient};
use crate::ops::{Array, Backend, Window};
use crate::plan::Keep;
use crate::{Context, Parameters, Result, Value};

/// A square convolution with no bias, made to be followed by [`BatchNorm`](super::BatchNorm).
#[derive(Clone, Copy, Debug)]
pub struct Conv2d {
    pub(super) weight: Parameter,
    pub(super) window: Window,
}

impl Conv2d {
    /// Declares `{name}.weight`, `[outputs, inputs, size, size]`, drawn as torchvision's ResNets
    /// draw theirs. The stride is 1 and the padding `size / 2`.
    pub fn new(
        parameters: &mut Parameters,
        name: &str,
        inputs: usize,
        outputs: usize,
        size: usize,
    ) -> Result<Self> {
        let init = Init::normal((2.0 / (outputs as f32 * (size as f32).powi(2))).sqrt());
        let weight = parameters.weight(format!("{name}.weight"), &[outputs, inputs, size, size], init)?;
        Ok(Self { weight, window: Window { size, stride: 1, padding: size / 2 } })
    }

    /// The same layer with another stride.
    #[must_use]
    pub fn stride(self, stride: usize) -> Self {
        Self { window: Window { stride, ..self.window }, ..self }
    }

    /// The same layer with another padding, which must be less than its size.
    #[must_use]
    pub fn padding(self, padding: usize) -> Self {
        Self { window: Window { padding, ..self.window }, ..self }
    }

    /// The output's shape for an input's.
    pub(super) fn output(&self, cx: &Context, input: [usize; 4]) -> Result<[usize; 4]> {
        cx.session.store.parameters.check_owns([self.weight])?;
        let declared = &cx.session.store.parameters[self.weight];
        require!(
            input[3] == declared.dims[1],
            "`{}` takes {} channels, last, but its input is {input:?}",
            declared.name,
            declared.dims[1]
        );
        super::pool::slide(self.window, [input[0], input[1], input[2], declared.dims[0]])
    }

    /// Applies the layer.
    pub fn forward(&self, cx: &mut Context, x: Value) -> Result<Value> {
        cx.layer("conv", Some(self.weight));
        let (Self { weight: parameter, window }, x) = (*self, cx.activation(x)?);
        let (dims, weight) =
            (self.output(cx, x.array.shape("a convolution's input")?)?, cx.parameter(parameter).clone());
        let convolve = move |backend: &Backend, x: &Array| {
            let y = backend.empty(&dims, x.dtype())?;
            backend.run(Conv { window, x, weight: &weight, y: &y }).map(|()| y)
        };
        let y = convolve(cx.backend, &x.array)?;
        let (slot, saved) = (x.slot, cx.trains([parameter]).then(|| x.saved()));
        // The output follows from an input that is kept anyway.
        let redo = (cx.keep() == Some(Keep::Least) && saved.is_some() && !x.is_redone()).then_some(x.array);
        let y = cx.result(y, slot.is_some() || saved.is_some(), move |b, dy| {
            let (backend, store, dy) = (b.backend, b.session.store, &dy);
            // The input goes before its gradient comes.
            if let Some((saved, dweight)) = saved.zip(store.gradient(parameter)?.as_ref()) {
                backend.run(ConvWeightGradient { window, x: &saved(backend)?, dy, dweight })?;
            }
            let weight = store.array(parameter);
            b.write(slot, |dx, accumulate| {
                backend.run(ConvInputGradient { window, dy, weight, dx, accumulate })
            })
        });
        let Some(x) = redo else { return Ok(y) };
        Ok(y.redone_by(move |backend| convolve(backend, &x)))
    }
}
