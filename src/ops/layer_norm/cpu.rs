//! On the CPU.

use super::{LayerNorm, LayerNormGradient};
use crate::backend::cpu::sums::add_wide;
use crate::backend::cpu::{CpuForm, Machine, as_doubles, math, vectorised};
use crate::ops::row_norm::RowNorm;

/// The rows of the backward are cut into at most this many runs, whose sums are added in order.
const RUNS: usize = 16;
/// Rows that are summed in f32 before their sum moves to f64.
const BLOCK: usize = 32;

/// Gives `row` a mean of zero and a variance of one, and returns the factor that did so.
#[inline(always)]
fn standardise(row: &mut [f32], epsilon: f32) -> f32 {
    let mean = math::sum(row) / row.len() as f32;
    row.iter_mut().for_each(|value| *value -= mean);
    let gain = (math::dot(row, row) / row.len() as f32 + epsilon).sqrt().recip();
    row.iter_mut().for_each(|value| *value *= gain);
    gain
}

impl CpuForm for LayerNorm<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        cpu.threads * self.y.width()
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { of: RowNorm { x, weight, epsilon }, bias, y } = *self;
        let rows = x.height();
        let width = x.width();
        let [x, y] = cpu.views([x, y]);
        let [weight, bias] = [weight, bias].map(|array| cpu.view(array).all::<f32>());
        vectorised!(cpu.ranges_with(scratch, width, rows, width), |values, rows| {
            for row in rows {
                x.read_into(row * width, values);
                standardise(values, epsilon);
                for ((value, weight), bias) in values.iter_mut().zip(weight).zip(bias) {
                    *value = *value * weight + bias;
                }
                // SAFETY: these rows are the task's own, and it has copied its inputs there.
                unsafe { y.write(row * width, values) };
            }
        });
    }
}

impl LayerNormGradient<'_> {
    fn runs(&self) -> usize {
        self.dx.height().div_ceil(BLOCK).min(RUNS)
    }

    /// The f32 elements that hold one run's f64 sums for the weight and the bias.
    fn run_len(&self) -> usize {
        4 * self.dx.width() + 2
    }
}

impl CpuForm for LayerNormGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        self.runs() * self.run_len() + cpu.threads * 4 * self.dx.width()
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { of: RowNorm { x, weight, epsilon }, dy, dx, dweight, dbias } = *self;
        let rows = x.height();
        let width = x.width();
        let runs = self.runs();
        let run_len = self.run_len();
        let [x, dy, dx] = cpu.views([x, dy, dx]);
        let weight = cpu.view(weight).all::<f32>();
        let (all_totals, scratch) = scratch.split_at_mut(runs * run_len);
        all_totals.fill(0.0);
        let shared = cpu.share(all_totals);
        vectorised!(cpu.ranges_with(scratch, 4 * width, runs, rows / runs * width), |buffer, own_runs| {
            let (sums, rest) = buffer.split_at_mut(2 * width);
            let (unit, gradient) = rest.split_at_mut(width);
            for run in own_runs {
                // SAFETY: this run is the task's own.
                let totals = as_doubles(unsafe { shared.slice_mut(run * run_len, run_len) });
                let end = rows * (run + 1) / runs;
                for block in (rows * run / runs..end).step_by(BLOCK) {
                    sums.fill(0.0);
                    let (weight_sums, bias_sums) = sums.split_at_mut(width);
                    for row in block..end.min(block + BLOCK) {
                        x.read_into(row * width, unit);
                        dy.read_into(row * width, gradient);
                        let gain = standardise(unit, epsilon);
                        math::add(bias_sums, gradient);
                        for ((sum, g), unit) in weight_sums.iter_mut().zip(&*gradient).zip(&*unit) {
                            *sum += g * unit;
                        }
                        math::multiply(gradient, weight);
                        let mean = math::sum(gradient) / width as f32;
                        let along = math::dot(gradient, unit) / width as f32;
                        for (g, unit) in gradient.iter_mut().zip(&*unit) {
                            *g = gain * (*g - mean - unit * along);
                        }
                        // SAFETY: these rows are the task's own, and it has copied its inputs there.
                        unsafe { dx.write(row * width, gradient) };
                    }
                    add_wide(totals, sums);
                }
            }
        });

        let (first, others) = all_totals.split_at_mut(run_len);
        let totals = &mut as_doubles(first)[..2 * width];
        for run in others.chunks_exact_mut(run_len) {
            totals.iter_mut().zip(as_doubles(run)).for_each(|(total, sum)| *total += *sum);
        }
        for (out, totals) in [dweight, dbias].into_iter().zip(totals.chunks(width)) {
            let Some(out) = out else { continue };
            // SAFETY: the tasks are done, and the contract lets no other operand overlap this one.
            let out = unsafe { cpu.view(out).all_mut::<f32>() };
            out.iter_mut().zip(totals).for_each(|(out, &total)| *out += total as f32);
        }
    }
}
