//! On the CPU.

use super::{LstmGradient, LstmStep};
use crate::backend::cpu::gates::GateColumns;
use crate::backend::cpu::math::{sigmoid, tanh};
use crate::backend::cpu::{CHUNK, CpuForm, Machine, chunks, vectorised};

impl CpuForm for LstmStep<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { of, input, hidden, state, next, next_cell } = *self;
        let rows = of.cell.height();
        let width = of.cell.width();
        let [input, hidden, state, next, next_cell] = cpu.views([input, hidden, state, next, next_cell]);
        let [gates, cell] = cpu.views([of.gates, of.cell]);
        let mask = of.mask.map(|mask| cpu.view(mask).all::<u32>());
        vectorised!(cpu.ranges(rows, 4 * width), |rows| {
            let [mut x, mut h] = [[[0.0; CHUNK]; 4]; 2];
            let [mut c, mut out] = [[[0.0; CHUNK]]; 2];
            for row in rows {
                for (column, len) in chunks(0..width) {
                    let columns = GateColumns { row, width, column, len };
                    columns.read(cell, &mut c);
                    if mask.is_none_or(|mask| mask[row] != 0) {
                        columns.read(input, &mut x);
                        columns.read(hidden, &mut h);
                        for i in 0..len.min(CHUNK) {
                            x[0][i] = sigmoid(x[0][i] + h[0][i]);
                            x[1][i] = sigmoid(x[1][i] + h[1][i]);
                            x[2][i] = tanh(x[2][i] + h[2][i]);
                            x[3][i] = sigmoid(x[3][i] + h[3][i]);
                            c[0][i] = x[1][i] * c[0][i] + x[0][i] * x[2][i];
                            out[0][i] = x[3][i] * tanh(c[0][i]);
                        }
                        // SAFETY: these rows are the task's own, and it has copied its inputs there.
                        unsafe { columns.write(gates, x.each_ref()) };
                    } else {
                        columns.read(state, &mut out);
                    }
                    // SAFETY: as for the gates.
                    unsafe {
                        columns.write(next, out.each_ref());
                        columns.write(next_cell, c.each_ref());
                    }
                }
            }
        });
    }
}

impl CpuForm for LstmGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { of, dnext, dnext_cell, dgates, dstate, dcell } = *self;
        let rows = of.cell.height();
        let width = of.cell.width();
        let [dnext, dnext_cell, dgates, dstate, dcell] =
            cpu.views([dnext, dnext_cell, dgates, dstate, dcell]);
        let [gates, cell] = cpu.views([of.gates, of.cell]);
        let mask = of.mask.map(|mask| cpu.view(mask).all::<u32>());
        vectorised!(cpu.ranges(rows, 4 * width), |rows| {
            let mut g = [[0.0; CHUNK]; 4];
            let [mut c, mut dh, mut dc] = [[[0.0; CHUNK]]; 3];
            for row in rows {
                for (column, len) in chunks(0..width) {
                    let columns = GateColumns { row, width, column, len };
                    columns.read(dnext, &mut dh);
                    columns.read(dnext_cell, &mut dc);
                    if mask.is_none_or(|mask| mask[row] != 0) {
                        columns.read(gates, &mut g);
                        columns.read(cell, &mut c);
                        for i in 0..len.min(CHUNK) {
                            let input = g[0][i];
                            let forget = g[1][i];
                            let new = g[2][i];
                            let output = g[3][i];
                            let squashed = tanh(forget * c[0][i] + input * new);
                            let total = dc[0][i] + dh[0][i] * output * (1.0 - squashed * squashed);
                            g[0][i] = total * new * input * (1.0 - input);
                            g[1][i] = total * c[0][i] * forget * (1.0 - forget);
                            g[2][i] = total * input * (1.0 - new * new);
                            g[3][i] = dh[0][i] * squashed * output * (1.0 - output);
                            dh[0][i] = 0.0;
                            dc[0][i] = total * forget;
                        }
                    } else {
                        g = [[0.0; CHUNK]; 4];
                    }
                    // SAFETY: these rows are the task's own, and it has copied its inputs there.
                    unsafe {
                        columns.write(dgates, g.each_ref());
                        columns.write(dstate, dh.each_ref());
                        columns.write(dcell, dc.each_ref());
                    }
                }
            }
        });
    }
}
