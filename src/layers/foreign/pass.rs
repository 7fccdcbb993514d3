//! Builds a user's module on tensors of ours and runs it once, under a watch on its memory.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Shape, Tensor, Var};

use super::module::Instance;
use super::tensors;
use crate::autograd::Role;
use crate::error::message_of;
use crate::memory::watch::{self, Limits, Stopped, Usage};
use crate::{Error, Result};

/// What a forward is given.
pub(super) struct Arguments {
    /// Flat variables, in the binding's order.
    pub weights: Vec<Tensor>,
    pub inputs: Vec<Tensor>,
    /// What it computes in.
    pub dtype: DType,
    pub training: bool,
    /// Which weights, and then which inputs, Candle's graph is to follow. Empty for no graph.
    pub tracked: Vec<bool>,
}

/// One forward of a module, with Candle's graph if it was recorded.
pub(super) struct ModulePass {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// What the module was built on. Its buffers are copies, which the pass may have changed.
    pub tensors: Vec<Tensor>,
}

/// Runs `work` for the module called `name`. A stop is [`Error::Budget`].
pub(super) fn watched<T: 'static>(
    name: &str,
    limits: Limits,
    work: impl FnOnce() -> Result<T> + 'static,
) -> Result<(T, Usage)> {
    match watch::run(limits, work) {
        Ok((result, usage)) => Ok((result?, usage)),
        Err(Stopped { held, refused }) => Err(Error::Budget(format!(
            "the budget is too small: `{name}` was stopped before it passed it, when it held {held} and asked for \
             {refused} more\nCandle cannot be made to free that, so start the program again with a larger budget, \
             smaller inputs, or the module in several blocks"
        ))),
    }
}

impl ModulePass {
    pub(super) fn run(instance: &Instance, arguments: Arguments, limits: Limits) -> Result<(Self, Usage)> {
        let own = instance.clone();
        watched(instance.name(), limits, move || Self::forward(&own, &arguments))
    }

    /// Candle has no `no_grad`, so what is not tracked is a detached view.
    fn forward(instance: &Instance, arguments: &Arguments) -> Result<Self> {
        let mut tracked = arguments.tracked.iter().copied().chain(std::iter::repeat(false));
        let mut tensors = Vec::new();
        for ((flat, (_, declared)), tracked) in
            arguments.weights.iter().zip(instance.tensors()).zip(&mut tracked)
        {
            let flat = if tracked { flat.clone() } else { flat.detach() };
            let tensor = flat.reshape(&declared.dims[..])?.to_dtype(arguments.dtype)?;
            let is_buffer = declared.role == Role::Buffer;
            tensors.push(if is_buffer { Var::from_tensor(&tensor.detach())?.into_inner() } else { tensor });
        }
        let mut inputs = Vec::new();
        for (input, tracked) in arguments.inputs.iter().zip(tracked) {
            // Candle sums a leaf's gradient properly only if the leaf is a variable.
            inputs.push(if tracked { Var::from_tensor(input)?.into_inner() } else { input.clone() });
        }

        let device = inputs.first().map_or(&Device::Cpu, Tensor::device);
        let builder = tensors::provide(&instance.binding, &tensors, arguments.dtype, device);
        let outputs = (instance.module.build)(builder)
            .and_then(|function| {
                function(&inputs, arguments.training)?.iter().map(Tensor::contiguous).collect()
            })
            .map_err(|cause| {
                let shapes: Vec<_> = inputs.iter().map(Tensor::dims).collect();
                blame(cause, &format!("`{}` failed on inputs of shapes {shapes:?}", instance.name()))
            })?;
        Ok(Self { inputs, outputs, tensors })
    }

    /// From the gradient of each output that has one.
    pub(super) fn backward(
        &self,
        name: &str,
        seeds: &[Option<Tensor>],
        limits: Limits,
    ) -> Result<(GradStore, Usage)> {
        let pairs = self.outputs.iter().zip(seeds);
        let seeded: Vec<_> =
            pairs.filter_map(|(output, seed)| Some((output.clone(), Seed(seed.clone()?)))).collect();
        watched(name, limits, move || {
            let mut roots = seeded.into_iter().map(|(output, seed)| output.apply_op1(seed));
            let first = roots.next().unwrap_or_else(|| Tensor::new(0f32, &Device::Cpu))?;
            let root = roots.try_fold(first, |sum, root| sum + root?)?;
            let context =
                "Candle's backward failed (for pooling and strided convolution, use this crate's layers)";
            root.backward().map_err(|cause| blame(cause, context))
        })
    }
}

/// A failure of the user's code, unless the device is merely full.
fn blame(cause: candle_core::Error, context: &str) -> Error {
    match Error::from(cause) {
        Error::Candle(cause) => Error::Model(format!("{context}: {}", message_of(&cause))),
        full => full,
    }
}

/// A scalar whose gradient is the given tensor. It takes less than half the memory of `sum(y * gradient)`.
struct Seed(Tensor);

impl CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "seed"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn cuda_fwd(&self, storage: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        Ok((storage.device().zeros_impl(&().into(), DType::F32)?, ().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle_core::Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}
