//! On the CPU.

use std::ops::Range;

use super::{BLOCK, Code, Decode, Encode, Slab};
use crate::backend::Array;
use crate::backend::cpu::dense::{Panel, StoredRows};
use crate::backend::cpu::{ArrayView, CHUNK, CpuForm, Machine, Region, chunks, vectorised};

/// Quantised rows as a product's operand, which are decoded as they are packed.
pub(crate) struct Quantised<'call> {
    cpu: Machine<'call>,
    bytes: ArrayView<'call>,
    code: Code,
    row_bytes: usize,
    /// After any transposition.
    columns: usize,
    transposed: bool,
}

impl<'call> Quantised<'call> {
    pub(crate) fn new(cpu: Machine<'call>, slab: &'call Slab, code: Code, transposed: bool) -> Self {
        let columns = if transposed { slab.array.height() } else { slab.width };
        Self { columns, transposed, ..Self::rows_of(cpu, &slab.array, code, slab.width) }
    }

    fn rows_of(cpu: Machine<'call>, bytes: &'call Array, code: Code, width: usize) -> Self {
        let row_bytes = code.row_bytes(width);
        Self { cpu, bytes: cpu.view(bytes), code, row_bytes, columns: width, transposed: false }
    }
}

impl StoredRows for Quantised<'_> {
    #[inline(never)]
    fn read_into(&self, row: usize, column: usize, buffer: &mut [f32]) {
        let row = self.bytes.slice(row * self.row_bytes, self.row_bytes);
        vectorised!(self.cpu.level, { self.code.decode_row(row, column, buffer) });
    }

    fn prefetch(&self, row: usize, column: usize, len: usize) {
        let start = row * self.row_bytes + column / BLOCK * self.code.block_bytes();
        self.bytes.prefetch(start, self.code.row_bytes(len));
    }

    fn region(&self, rows: Range<usize>, columns: Range<usize>) -> Region {
        let start = rows.start * self.row_bytes + columns.start / BLOCK * self.code.block_bytes();
        self.bytes.region((start, self.row_bytes), [rows.len(), self.code.row_bytes(columns.len())])
    }

    fn wanted(&self, column: usize, depth: Range<usize>) -> Panel {
        Panel { level: self.cpu.level, columns: self.columns, transposed: self.transposed, column, depth }
    }
}

impl CpuForm for Decode<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { code, from, to } = *self;
        let width = to.width();
        let stored = Quantised::rows_of(cpu, from, code, width);
        let out = cpu.view(to);
        cpu.ranges(to.height(), width, &|rows| {
            let mut buffer = [0.0; CHUNK];
            for row in rows {
                for (column, len) in chunks(0..width) {
                    stored.read_into(row, column, &mut buffer[..len]);
                    // SAFETY: these rows are the task's own, and the input lies elsewhere.
                    unsafe { out.write(row * width + column, &buffer[..len]) };
                }
            }
        });
    }
}

impl CpuForm for Encode<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { code, noise, from, to } = *self;
        let width = from.width();
        let row_bytes = code.row_bytes(width);
        let [values, out] = cpu.views([from, to]);
        vectorised!(cpu.ranges(from.height(), width), |rows| {
            for row in rows {
                // SAFETY: these rows are the task's own, and the input lies elsewhere.
                let stored = unsafe { out.slice_mut(row * row_bytes, row_bytes) };
                let noise = noise.wrapping_add((row * width.next_multiple_of(BLOCK)) as u32);
                code.encode_row(values.slice(row * width, width), noise, stored);
            }
        });
    }
}
