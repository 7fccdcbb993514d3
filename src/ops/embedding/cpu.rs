//! On the CPU.

use super::{Gather, Scatter};
use crate::backend::cpu::{CHUNK, Machine, chunks, vectorised};
use crate::backend::{CpuForm, total};

impl CpuForm for Gather<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { table, ids, out, totals } = *self;
        let words = table.height();
        let width = table.width();
        let table = cpu.view(table);
        let ids = cpu.view(ids).all::<u32>();
        let out = cpu.view(out);
        for (row, id) in ids.iter().map(|&id| id as usize).enumerate() {
            if id < words {
                // SAFETY: there is one thread, and the contract lets no two operands overlap.
                unsafe { out.write(row * width, table.slice(id * width, width)) };
            } else {
                for (column, len) in chunks(0..width) {
                    // SAFETY: as above.
                    unsafe { out.write(row * width + column, &[0.0; CHUNK][..len]) };
                }
                // SAFETY: as above.
                let totals = unsafe { cpu.view(totals).all_mut::<f64>() };
                totals[total::BAD_IDS] = 1.0;
            }
        }
    }
}

impl CpuForm for Scatter<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { dy, ids, padding, first, dtable } = *self;
        let wanted = first..first + dtable.height();
        let width = dtable.width();
        let dy = cpu.view(dy);
        let ids = cpu.view(ids).all::<u32>();
        let dtable = cpu.view(dtable);
        vectorised!(cpu.level, {
            let mut buffer = [0.0; CHUNK];
            for (row, &id) in ids
                .iter()
                .enumerate()
                .filter(|&(_, &id)| Some(id) != padding && wanted.contains(&(id as usize)))
            {
                for (column, len) in chunks(0..width) {
                    let values = dy.read(row * width + column, &mut buffer[..len]);
                    // SAFETY: there is one thread, and the contract lets no two operands overlap.
                    unsafe { dtable.add((id as usize - first) * width + column, values) };
                }
            }
        });
    }
}
