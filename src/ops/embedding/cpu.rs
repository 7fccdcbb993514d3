//! On the CPU.

use super::{Gather, Scatter};
use crate::backend::cpu::sums::{SHORT_SUM, sum_rows};
use crate::backend::cpu::{CHUNK, CpuForm, Machine, chunks, vectorised};
use crate::backend::total;

impl CpuForm for Gather<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { table, first, words, ids, out, totals } = *self;
        let present = first..first + table.height();
        let width = table.width();
        let table = cpu.view(table);
        let ids = cpu.view(ids).all::<u32>();
        let out = cpu.view(out);
        let mut buffer = [0.0; CHUNK];
        for (row, id) in ids.iter().map(|&id| id as usize).enumerate() {
            if present.contains(&id) {
                for (column, len) in chunks(0..width) {
                    let values = table.read((id - first) * width + column, &mut buffer[..len]);
                    // SAFETY: there is one thread, and the contract lets no two operands overlap.
                    unsafe { out.write(row * width + column, values) };
                }
            } else if id >= words {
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

/// Rows that are sorted at a time. An f32 of the workspace holds any number below this exactly.
const MOST_SORTED: usize = 1 << 24;

impl CpuForm for Scatter<'_> {
    fn cpu_workspace(&self, _: Machine) -> usize {
        if self.ids.len() > SHORT_SUM { self.ids.len().min(MOST_SORTED) } else { 0 }
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { dy, ids, padding, first, dtable } = *self;
        let wanted = first..first + dtable.height();
        let is_added = |id: u32| Some(id) != padding && wanted.contains(&(id as usize));
        let width = dtable.width();
        let dy = cpu.view(dy);
        let ids = cpu.view(ids).all::<u32>();
        let dtable = cpu.view(dtable);
        if ids.len() <= SHORT_SUM {
            return vectorised!(cpu.level, {
                let mut buffer = [0.0; CHUNK];
                for (row, &id) in ids.iter().enumerate().filter(|&(_, &id)| is_added(id)) {
                    for (column, len) in chunks(0..width) {
                        let values = dy.read(row * width + column, &mut buffer[..len]);
                        // SAFETY: there is one thread, and the contract lets no two operands overlap.
                        unsafe { dtable.add((id as usize - first) * width + column, values) };
                    }
                }
            });
        }
        // One id may have a great many rows, so each id's are brought together and summed in f64.
        for (part, ids) in ids.chunks(MOST_SORTED).enumerate() {
            let rows = sorted_rows(ids, is_added, scratch);
            for rows in rows.chunk_by(|&a, &b| ids[a as usize] == ids[b as usize]) {
                let id = ids[rows[0] as usize] as usize;
                for (column, len) in chunks(0..width) {
                    let starts = rows.iter().map(|&row| (part * MOST_SORTED + row as usize) * width + column);
                    let sums = sum_rows(dy, starts, len, true).map(|sum| sum as f32);
                    // SAFETY: as above.
                    unsafe { dtable.add((id - first) * width + column, &sums[..len]) };
                }
            }
        }
    }
}

/// The numbers of the rows whose id `is_added`, by id and then in order, in `scratch`.
fn sorted_rows<'a>(ids: &[u32], is_added: impl Fn(u32) -> bool, scratch: &'a mut [f32]) -> &'a [f32] {
    let mut count = 0;
    for row in (0..ids.len()).filter(|&row| is_added(ids[row])) {
        scratch[count] = row as f32;
        count += 1;
    }
    let rows = &mut scratch[..count];
    rows.sort_unstable_by_key(|&row| (ids[row as usize], row as usize));
    rows
}
