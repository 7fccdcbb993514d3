//! The back end that runs the portable forms, which the tuned kernels are checked against.

use std::rc::Rc;

use candle_core::{DType, Device};

use super::array::Array;
use super::call::Call;
use super::kernels::Kernels;
use super::operation::Operation;
use crate::Result;
use crate::memory::Gauge;

/// The portable forms, on the device and in the memory of some tuned back end.
pub(super) struct Reference {
    host: Rc<dyn Kernels>,
}

impl Reference {
    pub(super) fn on(host: Rc<dyn Kernels>) -> Self {
        Self { host }
    }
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
