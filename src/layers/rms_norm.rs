//! Root-mean-square normalisation of `[.., width]`.

use crate::autograd::{Init, Parameter};
use crate::error::require;
use crate::ops::rms_norm::{self, Rms, RmsNormGradient};
use crate::ops::{Array, Backend};
use crate::plan::Keep;
use crate::{Context, Parameters, Result, Value};

/// `x / sqrt(mean(x²) + epsilon) * weight` over the last dimension, as `torch.nn.RMSNorm`.
///
/// `[.., width]` to the same shape.
///
/// ```
/// # mod example { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/common/doctest.rs")); }
/// # use example::*;
/// let mut parameters = Parameters::new();
/// let norm = RmsNorm::new(&mut parameters, "norm", 8, 1e-5)?;
/// # let inputs = [floats(&[2, 5, 8])];
/// # run(parameters, inputs, move |cx, [x]| {
/// // In a block, with x: [2, 5, 8]
/// let y = norm.forward(cx, x)?;
/// assert_eq!(y.dims(), [2, 5, 8]);
/// # Ok(()) })?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    weight: Parameter,
    epsilon: f32,
}

impl RmsNorm {
    /// Declares `{name}.weight`, `[width]`.
    pub fn new(parameters: &mut Parameters, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        require!(epsilon > 0.0 && epsilon.is_finite(), "`{name}` needs an epsilon above 0, not {epsilon}");
        let weight = parameters.weight(format!("{name}.weight"), &[width], Init::Constant(1.0))?;
        Ok(Self { weight, epsilon })
    }

    /// Normalises each row of `x`.
    pub fn forward(&self, cx: &mut Context, x: Value) -> Result<Value> {
        cx.session.store.parameters.check_owns([self.weight])?;
        cx.layer("rms norm", Some(self.weight));
        let layer = *self;
        let weight = cx.parameter(self.weight).clone();
        let name = &cx.session.store.parameters[self.weight].name;
        let width = weight.len();
        require!(x.dims().last() == Some(&width), "`{name}` takes rows of {width}, not {:?}", x.dims());
        let Value { array: x, slot, .. } = cx.activation(x)?;
        let input = x.clone();
        let normalise = move |backend: &Backend| -> Result<Array> {
            let of = Rms { x: &input, weight: &weight, epsilon: layer.epsilon };
            let y = backend.empty_like(&input)?;
            backend.run(rms_norm::RmsNorm { of, y: &y }).map(|()| y)
        };
        let tracked = slot.is_some() || cx.trains([self.weight]);
        let y = cx.result(normalise(cx.backend)?, tracked, move |b, dy| {
            let of = Rms { x: &x, weight: b.session.store.array(layer.weight), epsilon: layer.epsilon };
            let dx = b.backend.reuse(&dy)?;
            let dweight = b.session.store.gradient(layer.weight)?;
            b.backend.run(RmsNormGradient { of, dy: &dy, dx: &dx, dweight: dweight.as_ref() })?;
            drop((x, dy));
            b.add(slot, dx)
        });
        Ok(if cx.records(tracked) && cx.keep() != Some(Keep::All) { y.redone_by(normalise) } else { y })
    }
}
