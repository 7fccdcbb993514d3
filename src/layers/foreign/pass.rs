//! Builds a user's module on tensors of ours and runs it once, under a watch on its memory.

use candle_core::{DType, Device, Tensor, Var};

use super::module::Instance;
use super::record::{Record, Saved};
use super::watching::{blame, watched};
use crate::Result;
use crate::layers::custom::Forward;
use crate::memory::watch::{Limits, Usage};
use crate::nn::Masks;

/// What a forward is given.
pub(super) struct Arguments {
    /// Flat variables, in the binding's order.
    pub weights: Vec<Tensor>,
    pub inputs: Vec<Tensor>,
    /// What it computes in.
    pub dtype: DType,
    pub training: bool,
    /// Which weights, and then which inputs, are to have a gradient. Empty if no backward follows.
    pub tracked: Vec<bool>,
    pub masks: Masks,
}

/// One forward of a module.
pub(super) struct ModulePass {
    pub outputs: Vec<Tensor>,
    /// What the module was built on. Its buffers are copies, which the pass may have changed.
    pub tensors: Vec<Tensor>,
    pub record: Record,
}

impl ModulePass {
    pub(super) fn run(instance: &Instance, arguments: Arguments, limits: Limits) -> Result<(Self, Usage)> {
        let own = instance.clone();
        let masks = arguments.masks;
        masks.during(|| watched(instance.name(), limits, move || Self::forward(&own, arguments)))
    }

    fn forward(instance: &Instance, arguments: Arguments) -> Result<Self> {
        let Arguments { weights, mut inputs, dtype, training, tracked, .. } = arguments;
        let followed = if instance.module.has_backward { &[][..] } else { &tracked };
        let tensors = instance.views(&weights, followed, dtype)?;
        for (input, _) in inputs.iter_mut().zip(followed.iter().skip(weights.len())).filter(|pair| *pair.1) {
            // Candle sums a leaf's gradient properly only if the leaf is a variable.
            *input = Var::from_tensor(input)?.into_inner();
        }

        let device = inputs.first().or(weights.first()).map_or(&Device::Cpu, Tensor::device);
        let mut pass = Forward { training, saved: (!tracked.is_empty()).then(Vec::new) };
        let outputs =
            instance.build(&tensors, dtype, device).and_then(|built| built.forward(&mut pass, &inputs));
        let outputs: Vec<Tensor> = outputs
            .and_then(|outputs| outputs.iter().map(Tensor::contiguous).collect())
            .map_err(|cause| {
                let shapes: Vec<_> = inputs.iter().map(Tensor::dims).collect();
                blame(cause, |_| format!("`{}` failed on inputs of shapes {shapes:?}", instance.name()))
            })?;

        let record = match pass.saved.filter(|_| instance.module.has_backward) {
            Some(saved) => {
                let leaves = [&weights[..], &inputs];
                Record::Own(Saved::new(instance, saved, &tensors, leaves, &tracked, &outputs, dtype)?)
            }
            None => Record::Graph { leaves: [weights, inputs].concat(), outputs: outputs.clone() },
        };
        Ok(Self { outputs, tensors, record })
    }
}
