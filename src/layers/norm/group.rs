//! Group normalisation of `[N, .., channels]`.

use candle_core::DType;

use crate::error::require;
use crate::ops::group_norm::{self, GroupNormGradient, Groups};
use crate::ops::{Array, Backend};
use crate::params::{Init, Parameter};
use crate::{Context, Parameters, Result, Value};

/// Standardises each group of channels of each example, and then scales and shifts each channel, as
/// `torch.nn.GroupNorm`. Unlike batch norm, it allows micro-batches.
///
/// `[N, .., channels]` to the same shape.
///
/// ```no_run
/// let mut parameters = Parameters::new();
/// let norm = GroupNorm::new(&mut parameters, "norm", 2, 8, 1e-5)?;
#[doc = in_block!(parameters; x: [2, 5, 5, 8])]
/// let y = norm.forward(cx, x)?;
/// assert_eq!(y.dims(), [2, 5, 5, 8]);
#[doc = end_block!()]
/// ```
#[derive(Clone, Copy, Debug)]
pub struct GroupNorm {
    weight: Parameter,
    bias: Parameter,
    groups: usize,
    epsilon: f32,
}

impl GroupNorm {
    /// Declares `{name}.weight` and `{name}.bias`, both `[channels]`.
    pub fn new(
        parameters: &mut Parameters,
        name: &str,
        groups: usize,
        channels: usize,
        epsilon: f32,
    ) -> Result<Self> {
        require!(epsilon > 0.0 && epsilon.is_finite(), "`{name}` needs an epsilon above 0, not {epsilon}");
        let is_even = channels.is_multiple_of(groups);
        require!(is_even, "`{name}` cannot make {groups} equal groups of {channels} channels");
        let weight = parameters.weight(format!("{name}.weight"), &[channels], Init::Constant(1.0))?;
        let bias = parameters.weight(format!("{name}.bias"), &[channels], Init::Constant(0.0))?;
        Ok(Self { weight, bias, groups, epsilon })
    }

    /// Normalises each example of `x`.
    pub fn forward(&self, cx: &mut Context, x: Value) -> Result<Value> {
        cx.session.store.parameters.check_owns([self.weight, self.bias])?;
        cx.layer("group norm", Some(self.weight));
        let layer = *self;
        let weight = cx.parameter(self.weight).clone();
        let bias = cx.parameter(self.bias).clone();
        let name = &cx.session.store.parameters[self.weight].name;
        let channels = weight.len();
        let dims = x.dims().to_vec();
        require!(
            dims.len() >= 2 && dims.last() == Some(&channels) && !x.array.is_empty(),
            "`{name}` takes examples of {channels} channels, last, but its input is {dims:?}"
        );
        let images = dims[0];
        let Value { array, slot, .. } = cx.activation(x)?;
        let x = array.reshape(&[images, array.height() / images, channels])?;
        // The old view must go, or the new one would not be the buffer's only holder.
        drop(array);
        let normalise = move |backend: &Backend, x: Array| -> Result<[Array; 2]> {
            let y = backend.reuse(&x)?;
            let statistics = backend.empty(&[images, layer.groups, 2], DType::F32)?;
            let of = Groups { x: &x, weight: &weight, statistics: &statistics };
            backend.run(group_norm::GroupNorm { of, bias: &bias, epsilon: layer.epsilon, y: &y })?;
            Ok([y.reshape(&dims)?, statistics])
        };
        let tracked = slot.is_some() || cx.trains([self.weight, self.bias]);
        if !cx.records(tracked) {
            let [y, _] = normalise(cx.backend, x)?;
            return Ok(cx.output(y, tracked));
        }
        let input = x.clone();
        let [y, statistics] = normalise(cx.backend, x.clone())?;
        let y = cx.result(y, tracked, move |b, dy| {
            let store = b.session.store;
            let dx = b.backend.reuse(&dy)?;
            b.backend.run(GroupNormGradient {
                of: Groups { x: &x, weight: store.array(layer.weight), statistics: &statistics },
                dy: &dy,
                dx: &dx,
                dweight: store.gradient(layer.weight)?.as_ref(),
                dbias: store.gradient(layer.bias)?.as_ref(),
            })?;
            drop((x, dy));
            b.add(slot, dx)
        });
        Ok(cx.lean(y, move |backend| normalise(backend, input.clone()).map(|[y, _]| y)))
    }
}
