//! On the CPU.

use super::{Activate, ActivateGradient, Dropout, Function};
use crate::backend::CpuForm;
use crate::backend::cpu::elementwise::map;
use crate::backend::cpu::{Machine, math};

impl CpuForm for Activate<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { function, x, y } = *self;
        // SAFETY: the contract lets the output overlap an input only by being it.
        unsafe {
            match function {
                Function::Relu => map(cpu, [x], y, |_, [x]| math::relu(x)),
                Function::Tanh => map(
                    cpu,
                    [x],
                    y,
                    #[inline(always)]
                    |_, [x]| math::tanh(x),
                ),
            }
        }
    }
}

impl CpuForm for ActivateGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { function, y, dy, dx } = *self;
        // SAFETY: the contract lets the output overlap an input only by being it.
        unsafe {
            match function {
                Function::Relu => map(cpu, [y, dy], dx, |_, [y, dy]| if y > 0.0 { dy } else { 0.0 }),
                Function::Tanh => map(cpu, [y, dy], dx, |_, [y, dy]| dy * (1.0 - y * y)),
            }
        }
    }
}

impl CpuForm for Dropout<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { key, rate, x, y } = *self;
        let gain = 1.0 / (1.0 - rate);
        // SAFETY: the contract lets the output overlap an input only by being it.
        unsafe {
            map(cpu, [x], y, move |index, [x]| if key.uniform(index as u64) < rate { 0.0 } else { x * gain })
        };
    }
}
