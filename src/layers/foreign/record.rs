//! What a module's forward leaves for its backward, and that backward: Candle's, or the module's own.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Shape, Storage, Tensor};

use super::module::Instance;
use super::tensors::Built;
use super::watching::{blame, watched};
use crate::Result;
use crate::error::require;
use crate::layers::custom::{Backward, Leaf};
use crate::memory::watch::{Limits, Usage};

pub(super) enum Record {
    /// Candle's, from the weights and then the inputs.
    Graph {
        leaves: Vec<Tensor>,
        outputs: Vec<Tensor>,
    },
    Own(Saved),
}

/// What an operation with its own backward has kept.
#[derive(Clone)]
pub(super) struct Saved {
    tensors: Vec<Tensor>,
    leaves: Vec<Leaf>,
    outputs: Vec<(Shape, DType)>,
    /// See [`Record::holds`].
    holds: Vec<bool>,
    dtype: DType,
}

fn shares_memory(tensor: &Tensor, others: &[Tensor]) -> bool {
    let address = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr();
    others.iter().any(|other| address(other) == address(tensor))
}

impl Saved {
    /// The operation was built on `views` of the `weights`.
    pub(super) fn new(
        instance: &Instance,
        tensors: Vec<Tensor>,
        views: &[Tensor],
        [weights, inputs]: [&[Tensor]; 2],
        tracked: &[bool],
        outputs: &[Tensor],
        dtype: DType,
    ) -> Result<Self> {
        let mut leaves = Vec::new();
        for (((name, _), view), weight) in instance.binding.tensors.iter().zip(views).zip(weights) {
            let name = instance.own_name(name);
            require!(
                !shares_memory(view, &tensors),
                "`{}` saves its parameter `{name}`, which may be elsewhere by then; the backward finds it in `self`",
                instance.name()
            );
            leaves.push((Some(name.to_owned()), view.shape(), weight.dtype()));
        }
        leaves.extend(inputs.iter().map(|input| (None, input.shape(), input.dtype())));
        let leaves = leaves.into_iter().zip(tracked).map(|((name, shape, dtype), tracked)| Leaf {
            name,
            shape: shape.clone(),
            dtype: tracked.then_some(dtype),
            gradient: None,
        });
        let holds = inputs.iter().chain(outputs).map(|edge| shares_memory(edge, &tensors)).collect();
        let outputs = outputs.iter().map(|output| (output.shape().clone(), output.dtype())).collect();
        Ok(Self { tensors, leaves: leaves.collect(), outputs, holds, dtype })
    }

    fn backward(
        self,
        instance: &Instance,
        weights: &[Tensor],
        seeds: Vec<Option<Tensor>>,
    ) -> Result<Gradients> {
        let device = seeds.iter().flatten().next().map_or(Device::Cpu, |seed| seed.device().clone());
        let mut output_gradients = Vec::new();
        for (seed, (shape, dtype)) in seeds.into_iter().zip(&self.outputs) {
            output_gradients.push(match seed {
                Some(seed) => seed,
                None => Tensor::zeros((), *dtype, &device)?.broadcast_as(shape)?,
            });
        }
        let views = instance.views(weights, &[], self.dtype)?;
        let mut pass = Backward { leaves: self.leaves };
        let done = instance.build(&views, self.dtype, &device).and_then(|built| match built {
            Built::Operation(operation) => operation.backward(&mut pass, &self.tensors, &output_gradients),
            Built::Function(_) => Ok(()),
        });
        done.map_err(|cause| blame(cause, |_| format!("the backward of `{}` failed", instance.name())))?;
        Ok(pass.leaves.into_iter().map(|leaf| leaf.gradient).collect())
    }
}

/// Of the weights and then the inputs. `None` where there is none.
pub(super) type Gradients = Vec<Option<Tensor>>;

impl Record {
    /// Which of the inputs, and then of the outputs, it keeps alive. `None` for all of them.
    pub(super) fn holds(&self) -> Option<Vec<bool>> {
        if let Self::Own(saved) = self { Some(saved.holds.clone()) } else { None }
    }

    /// From the gradient of each output that has one. Only a module's own backward needs its `weights` again.
    pub(super) fn backward(
        &self,
        instance: &Instance,
        weights: Vec<Tensor>,
        seeds: &[Option<Tensor>],
        limits: Limits,
    ) -> Result<(Gradients, Usage)> {
        let (leaves, outputs) = match self {
            Self::Graph { leaves, outputs } => (leaves, outputs),
            Self::Own(saved) => {
                let saved = saved.clone();
                let own = instance.clone();
                let seeds = seeds.to_vec();
                return watched(instance.name(), limits, move || saved.backward(&own, &weights, seeds));
            }
        };
        let pairs = outputs.iter().zip(seeds);
        let seeded: Vec<_> =
            pairs.filter_map(|(output, seed)| Some((output.clone(), Seed(seed.clone()?)))).collect();
        let (found, usage) = watched(instance.name(), limits, move || {
            let mut roots = seeded.into_iter().map(|(output, seed)| output.apply_op1(seed));
            let first = roots.next().unwrap_or_else(|| Tensor::new(0f32, &Device::Cpu))?;
            let root = roots.try_fold(first, |sum, root| sum + root?)?;
            root.backward().map_err(|cause| blame(cause, backward_failure))
        })?;
        let gradient = |leaf: &Tensor| found.get(leaf).filter(|_| leaf.is_variable()).map(Tensor::detach);
        Ok((leaves.iter().map(gradient).collect(), usage))
    }
}

fn backward_failure(message: &str) -> String {
    let remedy = if message.contains("maxpool") {
        "use ckpt_train::nn::max_pool2d_with_stride"
    } else if message.contains("avgpool") {
        "use ckpt_train::nn::avg_pool2d_with_stride"
    } else if message.contains("not supported") {
        "give that operation a backward with Foreign::operation"
    } else {
        "if it has a strided convolution, use ckpt_train::layers::Conv2d"
    };
    format!("Candle's backward failed ({remedy})")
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
