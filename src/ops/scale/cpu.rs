//! On the CPU.

use crate::backend::cpu::{CpuForm, Machine, elementwise};

impl CpuForm for super::Scale<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { factor, x, y } = *self;
        // SAFETY: the contract lets the two overlap only wholly.
        unsafe { elementwise::map(cpu, [x], y, |_, [x]| factor * x) };
    }
}
