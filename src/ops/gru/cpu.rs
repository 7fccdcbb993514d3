//! On the CPU.

use super::{Gru, GruGradient};
use crate::backend::cpu::gates::GateColumns;
use crate::backend::cpu::math::{sigmoid, tanh};
use crate::backend::cpu::{CHUNK, CpuForm, Machine, chunks, vectorised};

impl CpuForm for Gru<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { input, hidden, state, mask, gates, next } = *self;
        let rows = state.height();
        let width = state.width();
        let [input, hidden, state, gates, next] = cpu.views([input, hidden, state, gates, next]);
        let mask = mask.map(|mask| cpu.view(mask).all::<u32>());
        vectorised!(cpu.ranges(rows, 4 * width), |rows| {
            let mut x = [[0.0; CHUNK]; 3];
            let mut h = [[0.0; CHUNK]; 3];
            let mut old = [[0.0; CHUNK]];
            for row in rows {
                for (column, len) in chunks(0..width) {
                    let columns = GateColumns { row, width, column, len };
                    columns.read(state, &mut old);
                    if mask.is_none_or(|mask| mask[row] != 0) {
                        columns.read(input, &mut x);
                        columns.read(hidden, &mut h);
                        for i in 0..len.min(CHUNK) {
                            x[0][i] = sigmoid(x[0][i] + h[0][i]);
                            x[1][i] = sigmoid(x[1][i] + h[1][i]);
                            x[2][i] = tanh(x[2][i] + x[0][i] * h[2][i]);
                            old[0][i] = x[2][i] + x[1][i] * (old[0][i] - x[2][i]);
                        }
                        // SAFETY: these rows are the task's own, and it has copied its inputs there.
                        unsafe { columns.write(gates, [&x[0], &x[1], &x[2], &h[2]]) };
                    }
                    // SAFETY: as for the gates.
                    unsafe { columns.write(next, [&old[0]]) };
                }
            }
        });
    }
}

impl CpuForm for GruGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { gates, state, mask, dnext, dinput, dhidden, dstate } = *self;
        let rows = state.height();
        let width = state.width();
        let [gates, state, dnext, dinput, dhidden, dstate] =
            cpu.views([gates, state, dnext, dinput, dhidden, dstate]);
        let mask = mask.map(|mask| cpu.view(mask).all::<u32>());
        vectorised!(cpu.ranges(rows, 4 * width), |rows| {
            let mut g = [[0.0; CHUNK]; 4];
            let mut old = [[0.0; CHUNK]];
            let mut d = [[0.0; CHUNK]];
            for row in rows {
                for (column, len) in chunks(0..width) {
                    let columns = GateColumns { row, width, column, len };
                    columns.read(dnext, &mut d);
                    if mask.is_none_or(|mask| mask[row] != 0) {
                        columns.read(gates, &mut g);
                        columns.read(state, &mut old);
                        for i in 0..len.min(CHUNK) {
                            let reset = g[0][i];
                            let update = g[1][i];
                            let new = g[2][i];
                            let dnext = d[0][i];
                            let dnew = dnext * (1.0 - update) * (1.0 - new * new);
                            g[0][i] = dnew * g[3][i] * reset * (1.0 - reset);
                            g[1][i] = dnext * (old[0][i] - new) * update * (1.0 - update);
                            g[2][i] = dnew;
                            g[3][i] = dnew * reset;
                            d[0][i] = dnext * update;
                        }
                    } else {
                        g = [[0.0; CHUNK]; 4];
                    }
                    // SAFETY: these rows are the task's own, and it has copied its inputs there.
                    unsafe {
                        columns.write(dinput, [&g[0], &g[1], &g[2]]);
                        columns.write(dhidden, [&g[0], &g[1], &g[3]]);
                        columns.write(dstate, [&d[0]]);
                    }
                }
            }
        });
    }
}
