//! On the CPU.

use super::{CausalSoftmax, SoftmaxGradient};
use crate::backend::cpu::{Machine, math, vectorised};
use crate::backend::{Array, CpuForm};

/// Two rows of `x` for each worker.
fn row_workspace(cpu: Machine, x: &Array) -> usize {
    2 * cpu.threads * x.width()
}

impl CpuForm for CausalSoftmax<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        row_workspace(cpu, self.weights)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { scores, group, scale, weights } = *self;
        let rows = scores.height();
        let width = scores.width();
        let [scores, weights] = [scores, weights].map(|array| cpu.view(array));
        cpu.ranges_with(scratch, width, rows, width, &|values, range| {
            vectorised!(cpu.level, {
                for row in range {
                    let (seen, hidden) = values.split_at_mut(width - (rows - 1 - row) / group);
                    scores.read_into(row * width, seen);
                    let top = math::max(seen);
                    seen.iter_mut().for_each(|value| *value = math::exp((*value - top) * scale));
                    let gain = math::sum(seen).recip();
                    // A denormal weight would slow each product that it enters many times over.
                    seen.iter_mut()
                        .for_each(|value| *value = if *value < 1e-20 { 0.0 } else { *value * gain });
                    hidden.fill(0.0);
                    // SAFETY: these rows are the task's own, and it has copied its inputs there.
                    unsafe { weights.write(row * width, values) };
                }
            });
        });
    }
}

impl CpuForm for SoftmaxGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        row_workspace(cpu, self.weights)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { weights, dweights, scale, dscores } = *self;
        let rows = weights.height();
        let width = weights.width();
        let [weights, dweights, dscores] = [weights, dweights, dscores].map(|array| cpu.view(array));
        cpu.ranges_with(scratch, width, rows, width, &|values, rows| {
            vectorised!(cpu.level, {
                for row in rows {
                    weights.read_into(row * width, values);
                    let gradient = dweights.slice::<f32>(row * width, width);
                    let mean = math::dot(values, gradient);
                    values.iter_mut().zip(gradient).for_each(|(value, g)| *value *= scale * (g - mean));
                    // SAFETY: these rows are the task's own, and it has copied its inputs there.
                    unsafe { dscores.write(row * width, values) };
                }
            });
        });
    }
}
