//! Puts a result into Candle's graph with a backward of our own, so that the graph keeps none of the steps to it.

use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail,
};

/// What a backward is given. It returns the gradient of each input that is `wanted`.
pub(super) struct Unwinding<'a> {
    /// Detached, as the rest is. Places beyond the inputs hold a filler, which is never wanted.
    pub inputs: [Tensor; 3],
    pub wanted: [bool; 3],
    pub y: Tensor,
    pub dy: &'a Tensor,
}

type Backward = dyn Fn(Unwinding) -> Result<[Option<Tensor>; 3]> + Send + Sync;

struct Attached {
    name: &'static str,
    /// Until Candle asks for it.
    result: Mutex<Option<Tensor>>,
    backward: Box<Backward>,
}

/// `result`, which was computed from the one to three `inputs` while they were detached, as their function.
pub(super) fn attach(
    name: &'static str,
    inputs: &[&Tensor],
    result: Tensor,
    backward: impl Fn(Unwinding) -> Result<[Option<Tensor>; 3]> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !inputs.iter().any(|input| input.track_op()) {
        return Ok(result);
    }
    let filler = inputs[0].detach();
    let argument = |place: usize| inputs.get(place).copied().unwrap_or(&filler);
    let result = Mutex::new(Some(result.contiguous()?));
    let attached = Attached { name, result, backward: Box::new(backward) };
    inputs[0].apply_op3(argument(1), argument(2), attached)
}

/// Sums over a long row need more than 16 bits.
pub(super) fn widened(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}

impl Attached {
    /// Candle cannot take a storage out of a tensor, so this copies it.
    fn storage<S: BackendStorage>(&self, own: fn(&Storage) -> Option<&S>) -> Result<(S, Shape)> {
        let result = self.result.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Some(result) = result else { bail!("{} was applied twice", self.name) };
        let (storage, layout) = result.storage_and_layout();
        match own(&storage) {
            Some(storage) if layout.start_offset() == 0 => {
                Ok((storage.try_clone(layout)?, result.shape().clone()))
            }
            _ => bail!("the result of {} is not a new tensor on its inputs' device", self.name),
        }
    }
}

/// The forward on one kind of device, which only hands over the result.
macro_rules! forward {
    ($name:ident, $device:ident, $S:ty) => {
        fn $name(&self, _: &$S, _: &Layout, _: &$S, _: &Layout, _: &$S, _: &Layout) -> Result<($S, Shape)> {
            self.storage(|storage| if let Storage::$device(own) = storage { Some(own) } else { None })
        }
    };
}

impl CustomOp3 for Attached {
    fn name(&self) -> &'static str {
        self.name
    }

    forward!(cpu_fwd, Cpu, CpuStorage);
    forward!(cuda_fwd, Cuda, CudaStorage);
    forward!(metal_fwd, Metal, MetalStorage);

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let inputs = [first, second, third];
        let wanted = inputs.map(Tensor::track_op);
        let unwinding = Unwinding { inputs: inputs.map(Tensor::detach), wanted, y: y.detach(), dy };
        Ok((self.backward)(unwinding)?.into())
    }
}
