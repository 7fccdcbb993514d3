//! On the CPU.

use super::{SiluGate, SiluGateGradient};
use crate::backend::CpuForm;
use crate::backend::cpu::{CHUNK, Machine, chunks, math, vectorised};

impl CpuForm for SiluGate<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { gate, up, y } = *self;
        let [gate, up, y] = [gate, up, y].map(|array| cpu.view(array));
        cpu.ranges(y.len(), 1, &|range| {
            vectorised!(cpu.level, {
                let [mut g, mut u] = [[0.0; CHUNK]; 2];
                for (start, len) in chunks(range) {
                    gate.read_into(start, &mut g[..len]);
                    for (g, u) in g.iter_mut().zip(up.read(start, &mut u[..len])) {
                        *g = *g * math::sigmoid(*g) * u;
                    }
                    // SAFETY: this range is the task's own, and its inputs have been read.
                    unsafe { y.write(start, &g[..len]) };
                }
            });
        });
    }
}

impl CpuForm for SiluGateGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { gate, up, dy, dgate, dup } = *self;
        let [gate, up, dy, dgate, dup] = [gate, up, dy, dgate, dup].map(|array| cpu.view(array));
        cpu.ranges(dy.len(), 1, &|range| {
            vectorised!(cpu.level, {
                let [mut g, mut u, mut d] = [[0.0; CHUNK]; 3];
                for (start, len) in chunks(range) {
                    gate.read_into(start, &mut g[..len]);
                    up.read_into(start, &mut u[..len]);
                    for ((g, u), d) in g.iter_mut().zip(&mut u).zip(dy.read(start, &mut d[..len])) {
                        let open = math::sigmoid(*g);
                        let dgate = d * *u * open * (1.0 + *g * (1.0 - open));
                        *u = d * *g * open;
                        *g = dgate;
                    }
                    // SAFETY: this range is the task's own, and its inputs have been read.
                    unsafe {
                        dgate.write(start, &g[..len]);
                        dup.write(start, &u[..len]);
                    }
                }
            });
        });
    }
}
