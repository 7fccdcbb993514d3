//! Whether a device's kernels compute what they should: a GPU's as the CPU's do, and the CPU's as Candle's own operations.

use candle_core::{DType, Device};

use crate::Result;
pub use crate::backend::check::Finding;
use crate::backend::check::{Case, Pair, ROUNDS};
pub use crate::backend::cuda::served::Served;
use crate::ops::{Backend, CASES, LAYERS};

/// A device, and the reference that it is compared with.
pub struct Check {
    subject: Backend,
    reference: Backend,
}

impl Check {
    /// Opens the kernels of `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let reference = if device.is_cpu() { Backend::portable() } else { Backend::tuned(&Device::Cpu)? };
        Ok(Self { subject: Backend::tuned(device)?, reference })
    }

    /// What opening the device has passed over, such as a cuDNN that is missing.
    pub fn notices(&self) -> Vec<String> {
        self.subject.kernels().take_notices()
    }

    /// The 16-bit type that the device prefers. One that prefers f16 has no bf16.
    pub fn half(&self) -> DType {
        self.subject.kernels().best_half()
    }

    /// Every operation in each type, on random shapes.
    pub fn operations(&self) -> Vec<Finding> {
        self.each(CASES, |pair, case, dtype| pair.compare(case, dtype, ROUNDS))
    }

    /// The shapes of real models' layers, for which a GPU's libraries pick other kernels than for small ones.
    pub fn layers(&self) -> Vec<Finding> {
        self.each(LAYERS, |pair, case, dtype| pair.compare_layer(case, dtype))
    }

    fn each(&self, families: &[&[Case]], compare: fn(Pair, Case, DType) -> Finding) -> Vec<Finding> {
        let pair = Pair { subject: &self.subject, reference: &self.reference };
        let mut dtypes = vec![DType::F32, self.half(), DType::F16];
        dtypes.dedup();
        let cases = families.iter().copied().flatten();
        cases.flat_map(|&case| dtypes.iter().map(move |&dtype| compare(pair, case, dtype))).collect()
    }
}

impl std::fmt::Debug for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Check").finish_non_exhaustive()
    }
}
