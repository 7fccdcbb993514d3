//! On the CPU.

use super::{SiluGate, SiluGateGradient};
use crate::backend::cpu::elementwise::{map, map_inlined, map_to_each};
use crate::backend::cpu::{CpuForm, Machine, math};

impl CpuForm for SiluGate<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { gate, up, y } = *self;
        // SAFETY: the contract lets the output overlap an input only by being it.
        unsafe { map_inlined!(cpu, [gate, up], y, gate * math::sigmoid(gate) * up) };
    }
}

impl CpuForm for SiluGateGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { gate, up, dy, dgate, dup } = *self;
        // SAFETY: the contract lets an output overlap an input only by being it.
        unsafe {
            map_to_each(
                cpu,
                [gate, up, dy],
                [dgate, dup],
                #[inline(always)]
                |_, [gate, up, dy]| {
                    let open = math::sigmoid(gate);
                    [dy * up * open * (1.0 + gate * (1.0 - open)), dy * gate * open]
                },
            );
        }
    }
}
