//! On the CPU.

use candle_core::DType;

use super::ColumnSum;
use crate::backend::cpu::sums::{SHORT_SUM, sum_rows};
use crate::backend::cpu::{CHUNK, CpuForm, Machine, chunks, vectorised};

impl CpuForm for ColumnSum<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { x, out } = *self;
        let rows = x.height();
        let width = x.width();
        let wide_out = out.dtype() == DType::F64;
        let [x, out] = cpu.views([x, out]);
        vectorised!(cpu.ranges(width.div_ceil(CHUNK), CHUNK * rows), |pieces| {
            for (column, len) in chunks(pieces.start * CHUNK..width.min(pieces.end * CHUNK)) {
                let starts = (0..rows).map(|row| row * width + column);
                let sums = sum_rows(x, starts, len, wide_out || rows > SHORT_SUM);
                if wide_out {
                    // SAFETY: these columns are the task's own.
                    let totals = unsafe { out.slice_mut::<f64>(column, len) };
                    totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
                } else {
                    // SAFETY: as above.
                    unsafe { out.add(column, &sums.map(|sum| sum as f32)[..len]) };
                }
            }
        });
    }
}
