//! On the CPU.

use super::{Combine, Operator, Rearrange, Strides, SumMiddle};
use crate::backend::cpu::sums::{SHORT_SUM, sum_rows};
use crate::backend::cpu::{ArrayView, CHUNK, CpuForm, Element, Machine, chunks, math, vectorised};

/// Moves elements that have the size of a `T`.
fn rearrange<T: Element>(cpu: Machine, from: ArrayView, view: Strides, to: ArrayView) {
    let from = from.all::<T>();
    cpu.ranges(to.len(), 1, &|range| {
        // SAFETY: this range is the task's own, and the source lies elsewhere.
        let to = unsafe { to.slice_mut::<T>(range.start, range.len()) };
        for run in view.runs(range) {
            let to = &mut to[run.place];
            let from = &from[run.source..];
            match view.inner_step() {
                0 => to.fill(from[0]),
                1 => to.copy_from_slice(&from[..to.len()]),
                step => to.iter_mut().enumerate().for_each(|(index, to)| *to = from[index * step]),
            }
        }
    });
}

impl CpuForm for Rearrange<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { from, view, to } = *self;
        let of_size = match from.dtype().size_in_bytes() {
            1 => rearrange::<u8>,
            2 => rearrange::<u16>,
            4 => rearrange::<u32>,
            _ => rearrange::<f64>,
        };
        of_size(cpu, cpu.view(from), view, cpu.view(to));
    }
}

impl CpuForm for Combine<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { operator, x, other, view, y } = *self;
        let [x, other, y] = cpu.views([x, other, y]);
        vectorised!(cpu.ranges(y.len(), 1), |range| {
            let [mut values, mut others] = [[0.0; CHUNK]; 2];
            for (start, len) in chunks(range) {
                for run in view.runs(start..start + len) {
                    let others = &mut others[run.place];
                    if view.inner_step() == 1 {
                        other.read_into(run.source, others);
                    } else {
                        others.fill(other.read(run.source, &mut [0.0])[0]);
                    }
                }
                let values = &mut values[..len];
                x.read_into(start, values);
                match operator {
                    Operator::Add => math::add(values, &others),
                    Operator::Multiply => math::multiply(values, &others),
                }
                // SAFETY: this range is the task's own, and `x` has been copied there.
                unsafe { y.write(start, values) };
            }
        });
    }
}

impl CpuForm for SumMiddle<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { x, out } = *self;
        let count = x.dims()[1];
        let inner = x.width();
        let pieces = inner.div_ceil(CHUNK);
        let [x, out] = cpu.views([x, out]);
        vectorised!(cpu.ranges(out.len() / inner * pieces, count * inner / pieces), |tasks| {
            let mut buffer = [0.0; CHUNK];
            for task in tasks {
                let outer = task / pieces;
                let column = task % pieces * CHUNK;
                let len = CHUNK.min(inner - column);
                let first = outer * count * inner + column;
                if inner == 1 {
                    let mut total = 0.0;
                    for (start, len) in chunks(first..first + count) {
                        total += f64::from(math::sum(x.read(start, &mut buffer[..len])));
                    }
                    buffer[0] = total as f32;
                } else {
                    let starts = (0..count).map(|row| first + row * inner);
                    buffer = sum_rows(x, starts, len, count > SHORT_SUM).map(|sum| sum as f32);
                }
                // SAFETY: these sums are the task's own.
                unsafe { out.write(outer * inner + column, &buffer[..len]) };
            }
        });
    }
}
