//! On the CPU.

use super::CrossEntropy;
use crate::backend::cpu::{Machine, math, vectorised};
use crate::backend::{CpuForm, total};

/// What each row reports: its loss, whether its guess was right, and whether its target was out of range.
const FIGURES: usize = 3;

impl CpuForm for CrossEntropy<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        FIGURES * self.logits.height() + cpu.threads * self.logits.width()
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { logits, targets, ignore, gradient, totals } = *self;
        let rows = logits.height();
        let classes = logits.width();
        let logits = cpu.view(logits);
        let targets = cpu.view(targets).all::<u32>();
        let (figures, scratch) = scratch.split_at_mut(FIGURES * rows);
        let shared = cpu.share(figures);
        cpu.ranges_with(scratch, classes, rows, classes, &|values, rows| {
            vectorised!(cpu.level, {
                for row in rows {
                    let ignored = Some(targets[row]) == ignore;
                    let target = targets[row] as usize;
                    // SAFETY: this row is the task's own.
                    let report = unsafe { shared.slice_mut::<f32>(row * FIGURES, FIGURES) };
                    if ignored || target >= classes {
                        report.copy_from_slice(&[0.0, 0.0, f32::from(!ignored)]);
                        values.fill(0.0);
                    } else {
                        logits.read_into(row * classes, values);
                        let top = math::max(values);
                        let own = values[target];
                        let hit = own == top && math::max(&values[..target]) < top;
                        values.iter_mut().for_each(|value| *value = math::exp(*value - top));
                        let sum = math::sum(values);
                        report.copy_from_slice(&[sum.ln() + (top - own), f32::from(hit), 0.0]);
                        if let Some(scale) = gradient {
                            values[target] -= sum;
                            values.iter_mut().for_each(|value| *value *= scale / sum);
                        }
                    }
                    if gradient.is_some() {
                        // SAFETY: this row is the task's own, and it has been copied.
                        unsafe { logits.write(row * classes, values) };
                    }
                }
            });
        });
        // SAFETY: the tasks are done, and the contract lets no other operand overlap the totals.
        let totals = unsafe { cpu.view(totals).all_mut::<f64>() };
        let is_scored = |&&target: &&u32| Some(target) != ignore && (target as usize) < classes;
        totals[total::SCORED] += targets.iter().filter(is_scored).count() as f64;
        for report in figures.chunks_exact(FIGURES) {
            totals[total::LOSS] += f64::from(report[0]);
            totals[total::CORRECT] += f64::from(report[1]);
            totals[total::BAD_IDS] = totals[total::BAD_IDS].max(report[2].into());
        }
    }
}
