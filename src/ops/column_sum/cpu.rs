//! On the CPU.

use super::ColumnSum;
use crate::backend::CpuForm;
use crate::backend::cpu::{CHUNK, Machine, chunks, math, vectorised};

impl CpuForm for ColumnSum<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { x, out } = *self;
        let rows = x.height();
        let width = x.width();
        let x = cpu.view(x);
        let out = cpu.view(out);
        cpu.ranges(width.div_ceil(CHUNK), CHUNK * rows, &|pieces| {
            vectorised!(cpu.level, {
                let mut buffer = [0.0; CHUNK];
                for (column, len) in chunks(pieces.start * CHUNK..width.min(pieces.end * CHUNK)) {
                    let mut sums = [0.0; CHUNK];
                    for row in 0..rows {
                        math::add(&mut sums, x.read(row * width + column, &mut buffer[..len]));
                    }
                    // SAFETY: these columns are the task's own.
                    unsafe { out.add(column, &sums[..len]) };
                }
            });
        });
    }
}
