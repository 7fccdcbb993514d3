//! On the CPU, where the threads share out the tiles of all the products.

use super::BatchedProduct;
use crate::backend::cpu::dense::Dense;
use crate::backend::cpu::tile::Tiling;
use crate::backend::cpu::{CpuForm, Machine, vectorised};
use crate::backend::{Array, Matrix, Work};

/// About how many multiplications take as long as a pass over one element.
const PER_ELEMENT: usize = 16;

fn oriented(array: &Array, transposed: bool) -> Matrix<'_> {
    Matrix { transposed, ..array.matrix() }
}

impl BatchedProduct<'_> {
    fn tiling(&self, cpu: Machine) -> Tiling {
        let [batch, sizes @ ..] = self.sizes();
        Tiling::shared_by(cpu, cpu.threads.div_ceil(batch), self.a.dtype(), sizes, [336, 512])
    }
}

impl CpuForm for BatchedProduct<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        self.tiling(cpu).workspace(cpu)
    }

    fn cpu_work(&self, work: Work) -> Work {
        work.tiled(self.a.dtype())
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { a, b, transposed, out, accumulate } = *self;
        let [batch, rows, columns, depth] = self.sizes();
        let heights = [a, b].map(|array| array.dims()[1]);
        let [a, b] =
            [Dense::new(cpu, oriented(a, transposed[0])), Dense::new(cpu, oriented(b, transposed[1]))];
        let out = cpu.view(out);
        let tiling = self.tiling(cpu);
        let tiles = tiling.count();
        let size = (rows * columns / tiles).saturating_mul(depth.div_ceil(PER_ELEMENT));
        cpu.ranges_with(scratch, tiling.thread_workspace(), batch * tiles, size, &|buffers, tasks| {
            for task in tasks {
                let entry = task / tiles;
                let sink = |row: usize, column: usize, values: &mut [f32]| {
                    let start = (entry * rows + row) * columns + column;
                    // SAFETY: no element reaches a sink twice, and the operands lie elsewhere.
                    vectorised!(cpu.level, { unsafe { out.put(start, values, accumulate) } });
                };
                let (a, b) = (a.nth(entry, heights[0]), b.nth(entry, heights[1]));
                tiling.tile(cpu, &[(&a, &b, 0..depth)], task % tiles, buffers, &sink);
            }
        });
    }
}
