//! On the CPU.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Rule, Slot, SumSquares, Update};
use crate::backend::cpu::{CHUNK, CpuForm, Machine, math, vectorised};
use crate::backend::total;

impl CpuForm for SumSquares<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { arrays, scale, totals } = *self;
        for array in arrays {
            let values = cpu.view(array).all::<f32>();
            let step = values.len().div_ceil(32).max(64 << 10);
            let parts: Vec<_> = values.chunks(step).map(|part| (part, AtomicU64::new(0))).collect();
            vectorised!(cpu.tasks(parts.len()), |task| {
                let mut sum = 0.0;
                let mut buffer = [0.0; CHUNK];
                for chunk in parts[task].0.chunks(CHUNK) {
                    let scaled = &mut buffer[..chunk.len()];
                    scaled.iter_mut().zip(chunk).for_each(|(scaled, value)| *scaled = value * scale);
                    sum += f64::from(math::dot(scaled, scaled));
                }
                parts[task].1.store(sum.to_bits(), Relaxed);
            });
            let sum: f64 = parts.iter().map(|part| f64::from_bits(part.1.load(Relaxed))).sum();
            // SAFETY: the tasks are done, and the contract lets no other operand overlap the totals.
            let totals = unsafe { cpu.view(totals).all_mut::<f64>() };
            totals[total::SQUARES] += sum;
        }
    }
}

impl CpuForm for Update<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { rule, slots } = *self;
        slots.iter().for_each(|slot| update(cpu, rule, slot));
    }
}

fn update(cpu: Machine, rule: Rule, slot: &Slot) {
    let [weight, gradient] = cpu.views([slot.weight, slot.gradient]);
    let [first, second] = [slot.first, slot.second].map(|moment| moment.map(|array| cpu.view(array)));
    vectorised!(cpu.ranges(weight.len(), 1), |range| {
        // Short passes over a few cache lines keep all four streams from memory in flight together.
        const SHORT: usize = 64;
        #[allow(clippy::redundant_locals, reason = "a copy here can stay in registers")]
        let rule = rule;
        let mut steps = [0.0; SHORT];
        let mut roots = [1.0; SHORT];
        for start in range.clone().step_by(SHORT) {
            let len = SHORT.min(range.end - start);
            // SAFETY: this range is the task's own, and the contract lets no two operands overlap.
            let weights = unsafe { weight.slice_mut::<f32>(start, len) };
            let steps = &mut steps[..len];
            for ((step, gradient), weight) in
                steps.iter_mut().zip(gradient.slice::<f32>(start, len)).zip(&*weights)
            {
                *step = gradient * rule.scale + rule.l2 * weight;
            }
            if let Some(second) = second {
                // SAFETY: as for the weights.
                let moments = unsafe { second.slice_mut::<f32>(start, len) };
                for ((moment, step), root) in moments.iter_mut().zip(&*steps).zip(&mut roots) {
                    *moment = rule.second_keep * *moment + rule.second_gain * step * step;
                    *root = moment.sqrt() * rule.root_scale + rule.epsilon;
                }
                if rule.divide_first {
                    for (step, root) in steps.iter_mut().zip(&mut roots) {
                        *step /= *root;
                        *root = 1.0;
                    }
                }
            }
            if let Some(first) = first {
                // SAFETY: as for the weights.
                let moments = unsafe { first.slice_mut::<f32>(start, len) };
                for (moment, step) in moments.iter_mut().zip(&mut *steps) {
                    *moment = rule.first_keep * *moment + rule.first_gain * *step;
                    *step = *moment;
                }
            }
            for ((weight, step), root) in weights.iter_mut().zip(&*steps).zip(&roots) {
                *weight = *weight * rule.shrink - rule.rate * step / root;
            }
        }
    });
}
