//! On the CPU.

use super::{Gemm, SlabProduct};
use crate::backend::cpu::dense::Dense;
use crate::backend::cpu::tile::{Right, Tiling};
use crate::backend::cpu::{CpuForm, Machine, math, vectorised};
use crate::backend::{Array, Matrix, Work};
use crate::ops::quantise::cpu::Quantised;

/// In the cost table, a product with fewer rows takes as long as one with this many.
const FEWEST_ROWS: f64 = 12.0;

/// All of a product but its right operand.
struct Product<'a> {
    a: Matrix<'a>,
    bias: Option<&'a Array>,
    out: Matrix<'a>,
    accumulate: bool,
}

impl<'a> Product<'a> {
    fn of_gemm(&Gemm { a, bias, out, accumulate, .. }: &Gemm<'a>) -> Self {
        Self { a, bias, out: out.matrix(), accumulate }
    }

    fn of_slab(&SlabProduct { a, bias, out, accumulate, .. }: &SlabProduct<'a>) -> Self {
        Self { a, bias, out, accumulate }
    }

    fn tiling(&self, cpu: Machine) -> Tiling {
        let sizes = [self.out.array.height(), self.out.columns, self.a.size().1];
        Tiling::new(cpu, self.a.array.dtype(), sizes, [336, 512])
    }

    fn work(&self, work: Work) -> Work {
        let flops = work.flops * (FEWEST_ROWS / self.out.array.height().max(1) as f64).max(1.0);
        Work { flops, ..work }.tiled(self.a.array.dtype())
    }

    fn run(&self, cpu: Machine, right: &dyn Right, scratch: &mut [f32]) {
        let Self { a, bias, out, accumulate } = *self;
        let result = cpu.view(out.array);
        let stride = out.stride();
        let first_column = out.first_column;
        let bias = bias.map(|bias| cpu.view(bias).all::<f32>());
        let sink = |row: usize, column: usize, values: &mut [f32]| {
            vectorised!(cpu.level, {
                result.prefetch((row + 2) * stride + first_column + column, values.len());
                if let Some(bias) = bias {
                    math::add(values, &bias[column..]);
                }
                // SAFETY: no element reaches a sink twice, and the operands lie elsewhere.
                unsafe { result.put(row * stride + first_column + column, values, accumulate) };
            });
        };
        self.tiling(cpu).run(cpu, (&Dense::new(cpu, a), right), a.size().1, scratch, &sink);
    }
}

impl CpuForm for Gemm<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        Product::of_gemm(self).tiling(cpu).workspace(cpu)
    }

    fn cpu_work(&self, work: Work) -> Work {
        Product::of_gemm(self).work(work)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        Product::of_gemm(self).run(cpu, &Dense::new(cpu, self.b), scratch);
    }
}

impl CpuForm for SlabProduct<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        Product::of_slab(self).tiling(cpu).workspace(cpu)
    }

    fn cpu_work(&self, work: Work) -> Work {
        Product::of_slab(self).work(work)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let product = Product::of_slab(self);
        match self.slab.code {
            None => product.run(cpu, &Dense::new(cpu, self.dense()), scratch),
            Some(code) => product.run(cpu, &Quantised::new(cpu, self.slab, code, self.transposed), scratch),
        }
    }
}
