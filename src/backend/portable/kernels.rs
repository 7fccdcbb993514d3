//! The back end that runs the portable forms, which the tuned kernels are checked against.

use candle_core::{DType, Device};

use crate::Result;
use crate::backend::array::Array;
use crate::backend::call::Call;
use crate::backend::cpu::kernels::Cpu;
use crate::backend::kernels::Kernels;
use crate::backend::operation::Operation;
use crate::memory::Gauge;

/// The portable forms, with the memory and the cost table of the tuned CPU kernels.
pub(in crate::backend) struct Reference {
    pub host: Cpu,
}

impl Kernels for Reference {
    fn device(&self) -> &Device {
        self.host.device()
    }

    fn gauge(&self) -> &dyn Gauge {
        self.host.gauge()
    }

    fn footprint(&self, bytes: u64) -> u64 {
        self.host.footprint(bytes)
    }

    fn best_half(&self) -> DType {
        self.host.best_half()
    }

    fn tile_elements(&self) -> usize {
        self.host.tile_elements()
    }

    /// No, as on CUDA, so that the layers' 16-bit weight copies are tested without a GPU.
    fn mixes_types(&self) -> bool {
        false
    }

    fn workspace(&self, _: &dyn Operation) -> usize {
        0
    }

    fn nanoseconds(&self, call: &Call) -> u64 {
        self.host.nanoseconds(call)
    }

    fn run(&self, call: Call, _: &Array) -> Result<()> {
        call.operation().run_portable()
    }
}
