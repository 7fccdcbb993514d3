//! On the CPU.

use super::Gemm;
use crate::backend::cpu::dense::Dense;
use crate::backend::cpu::tile::Tiling;
use crate::backend::cpu::{Machine, math, vectorised};
use crate::backend::{Array, CpuForm, Matrix, Work};

/// In the cost table, a product with fewer rows takes as long as one with this many.
const FEWEST_ROWS: f64 = 12.0;

fn tiling(cpu: Machine, a: Matrix, out: &Array) -> Tiling {
    Tiling::new(cpu, [out.height(), out.width(), a.size().1], [336, 512])
}

impl CpuForm for Gemm<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        tiling(cpu, self.a, self.out).workspace(cpu)
    }

    fn cpu_work(&self, work: Work) -> Work {
        Work { flops: work.flops * (FEWEST_ROWS / self.out.height().max(1) as f64).max(1.0), ..work }
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { a, b, bias, out, accumulate } = *self;
        let result = cpu.view(out);
        let width = out.width();
        let bias = bias.map(|bias| cpu.view(bias).all::<f32>());
        let sink = |row: usize, column: usize, values: &mut [f32]| {
            vectorised!(cpu.level, {
                if let Some(bias) = bias {
                    math::add(values, &bias[column..]);
                }
                // SAFETY: no element reaches a sink twice, and the operands lie elsewhere.
                unsafe { result.put(row * width + column, values, accumulate) };
            });
        };
        tiling(cpu, a, out).run(cpu, (&Dense::new(cpu, a), &Dense::new(cpu, b)), a.size().1, scratch, &sink);
    }
}
