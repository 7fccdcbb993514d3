//! The CPU as a back end, and its cost table.

use candle_core::{DType, Device};

use super::machine::Machine;
use super::simd::Level;
use crate::Result;
use crate::backend::array::Array;
use crate::backend::call::Call;
use crate::backend::kernels::Kernels;
use crate::backend::operation::Operation;
use crate::memory::{Gauge, HostGauge, allocator};

pub(in crate::backend) struct Cpu {
    level: Level,
    threads: usize,
    gauge: HostGauge,
}

impl Cpu {
    pub(in crate::backend) fn new() -> Self {
        Self::on(Level::detect(), rayon::current_num_threads())
    }

    pub(in crate::backend) fn on(level: Level, threads: usize) -> Self {
        Self { level, threads, gauge: HostGauge::default() }
    }
}

/// An array's shape, Candle's record of its tensor, and its share of the tape.
const BOOKKEEPING: u64 = 1024;

/// The cost table, from two cores of a server processor. Plans depend on its ratios only.
mod nanoseconds {
    pub(super) const PER_CALL: f64 = 3000.0;
    pub(super) const PER_FLOP: f64 = 1.0 / 300.0;
    pub(super) const PER_BYTE: f64 = 1.0 / 40.0;
    /// Converting. It outweighs the two bytes saved: there is no 16-bit arithmetic to gain from.
    pub(super) const PER_HALF: f64 = 0.06;
    pub(super) const PER_FUNCTION: f64 = 0.1;
}

impl Kernels for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn gauge(&self) -> &dyn Gauge {
        &self.gauge
    }

    fn footprint(&self, bytes: u64) -> u64 {
        allocator::footprint(bytes).saturating_add(BOOKKEEPING)
    }

    fn best_half(&self) -> DType {
        DType::BF16
    }

    /// Small enough to stay in the last-level cache between a tile's passes.
    fn tile_elements(&self) -> usize {
        2 << 20
    }

    /// Wide enough that a product with few rows still gives each thread whole tiles.
    fn slab_elements(&self) -> usize {
        4 << 20
    }

    fn mixes_types(&self) -> bool {
        true
    }

    fn workspace(&self, operation: &dyn Operation) -> usize {
        let floats = Machine::lend(self.level, self.threads, |cpu| operation.cpu_workspace(cpu));
        floats.saturating_mul(size_of::<f32>())
    }

    fn nanoseconds(&self, operation: &dyn Operation) -> u64 {
        use nanoseconds::*;
        let work = operation.cpu_work(operation.work());
        let moving = work.bytes * PER_BYTE + work.halves * PER_HALF;
        (PER_CALL + work.flops * PER_FLOP + moving + work.functions * PER_FUNCTION) as u64
    }

    fn run(&self, call: Call, workspace: &Array) -> Result<()> {
        let operation = call.operation();
        call.hold(workspace, &|| {
            Machine::lend(self.level, self.threads, |cpu| {
                // SAFETY: `hold` has checked that no operand overlaps the workspace.
                let scratch = unsafe { cpu.view(workspace).all_mut() };
                operation.run_cpu(cpu, scratch);
            });
            Ok(())
        })
    }
}
