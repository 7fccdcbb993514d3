//! On the CPU.

use super::CrossEntropy;
use crate::backend::cpu::{CpuForm, Machine, math, vectorised};
use crate::backend::total;

/// What each row reports: its loss, whether its guess was right, and whether its target was out of range.
const FIGURES: usize = 3;

/// A [`super::Weighting`], as threads see it.
#[derive(Clone, Copy)]
struct Scoring<'a> {
    smoothing: f32,
    spread: f32,
    all_spread: f32,
    weights: Option<&'a [f32]>,
}

impl Scoring<'_> {
    /// A row's figures. With `gradient`, its logits become that multiple of their gradient.
    #[inline(always)]
    fn score(self, values: &mut [f32], target: usize, gradient: Option<f32>) -> [f32; FIGURES] {
        let Self { smoothing, spread, all_spread, weights } = self;
        let top = math::max(values);
        let own = values[target];
        let hit = own == top && math::max(&values[..target]) < top;
        let direct = (1.0 - smoothing) * weights.map_or(1.0, |weights| weights[target]);
        // How far the logits lie below the top, by what they get of the target.
        let mut below = direct * (top - own);
        if smoothing > 0.0 {
            values.iter_mut().for_each(|value| *value -= top);
            below -= spread
                * if let Some(weights) = weights { math::dot(values, weights) } else { math::sum(values) };
        }
        let shift = if smoothing > 0.0 { 0.0 } else { top };
        values.iter_mut().for_each(|value| *value = math::exp(*value - shift));
        let sum = math::sum(values);
        let mass = direct + all_spread;
        if let Some(scale) = gradient {
            let own = (values[target] * mass - direct * sum) * (scale / sum);
            values.iter_mut().for_each(|value| *value *= mass * scale / sum);
            values[target] = own;
            match weights {
                _ if smoothing == 0.0 => {}
                Some(weights) => math::add_scaled(values, -scale * spread, weights),
                None => values.iter_mut().for_each(|value| *value -= scale * spread),
            }
        }
        [mass * sum.ln() + below, f32::from(hit), 0.0]
    }
}

impl CpuForm for CrossEntropy<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        FIGURES * self.logits.height() + cpu.threads * self.logits.width()
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { logits, targets, ignore, weighting, gradient, totals } = *self;
        let [spread, all_spread] = weighting.spread(logits.width());
        let weights = weighting.weights.map(|(weights, _)| cpu.view(weights).all::<f32>());
        let scoring = Scoring { smoothing: weighting.smoothing, spread, all_spread, weights };
        let rows = logits.height();
        let classes = logits.width();
        let logits = cpu.view(logits);
        let targets = cpu.view(targets).all::<u32>();
        let (figures, scratch) = scratch.split_at_mut(FIGURES * rows);
        let shared = cpu.share(figures);
        vectorised!(cpu.ranges_with(scratch, classes, rows, classes), |values, rows| {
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
                    report.copy_from_slice(&scoring.score(values, target, gradient));
                }
                if gradient.is_some() {
                    // SAFETY: this row is the task's own, and it has been copied.
                    unsafe { logits.write(row * classes, values) };
                }
            }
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
