//! On the CPU.

use super::{Distance, Measure};
use crate::backend::cpu::{CHUNK, CpuForm, Machine, as_doubles, chunks, math, vectorised};
use crate::backend::total;

/// The elements are cut into this many runs, whose sums are added in order.
const RUNS: usize = 32;

/// `ln(1 + x)` for `x` from 0 to 1, as `2 atanh(x / (2 + x))`.
#[inline(always)]
fn ln_one_plus(x: f32) -> f32 {
    let ratio = x / (2.0 + x);
    // Its square must not be a denormal, which is many times slower.
    let square = ratio.max(1e-9) * ratio.max(1e-9);
    let tail = 1.0 / 7.0 + square * (1.0 / 9.0 + square * (1.0 / 11.0 + square * (1.0 / 13.0)));
    2.0 * ratio * (1.0 + square * (1.0 / 3.0 + square * (1.0 / 5.0 + square * tail)))
}

/// The loss, and its derivatives by the prediction and by the target.
#[inline(always)]
fn compare(measure: Measure, prediction: f32, target: f32) -> [f32; 3] {
    let error = prediction - target;
    match measure {
        Measure::Squared => [error * error, 2.0 * error, -2.0 * error],
        Measure::Absolute => {
            let sign = if error == 0.0 { 0.0 } else { error.signum() };
            [error.abs(), sign, -sign]
        }
        Measure::BinaryCrossEntropy => {
            let odds = if prediction.abs() > 46.0 { 0.0 } else { math::exp(-prediction.abs()) };
            let probability = if prediction < 0.0 { odds } else { 1.0 } / (1.0 + odds);
            let loss = math::relu(prediction) - prediction * target + ln_one_plus(odds);
            [loss, probability - target, -prediction]
        }
    }
}

/// Turns the predictions and targets into their gradients, and gives the summed loss.
#[inline(always)]
fn compare_all(measure: Measure, scale: f32, predictions: &mut [f32], targets: &mut [f32]) -> f32 {
    let mut losses = [0.0; CHUNK];
    for ((loss, prediction), target) in losses.iter_mut().zip(&mut *predictions).zip(targets) {
        let figures = compare(measure, *prediction, *target);
        *loss = figures[0];
        *prediction = figures[1] * scale;
        *target = figures[2] * scale;
    }
    math::sum(&losses[..predictions.len()])
}

impl CpuForm for Distance<'_> {
    fn cpu_workspace(&self, _: Machine) -> usize {
        4 * RUNS
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { measure, predictions, targets, scale, dpredictions, dtargets, totals } = *self;
        let count = predictions.len();
        let [predictions, targets] = cpu.views([predictions, targets]);
        let gradients = [dpredictions, dtargets].map(|array| array.map(|array| cpu.view(array)));
        let sums = cpu.share(scratch);
        vectorised!(cpu.ranges(RUNS, count / RUNS), |runs| {
            let [mut first, mut second] = [[0.0; CHUNK]; 2];
            for run in runs {
                let mut sum = 0.0;
                for (start, len) in chunks(count * run / RUNS..count * (run + 1) / RUNS) {
                    let [first, second] = [&mut first[..len], &mut second[..len]];
                    predictions.read_into(start, first);
                    targets.read_into(start, second);
                    // A loop for each measure, so that none has a branch.
                    sum += f64::from(match measure {
                        Measure::Squared => compare_all(Measure::Squared, scale, first, second),
                        Measure::Absolute => compare_all(Measure::Absolute, scale, first, second),
                        Measure::BinaryCrossEntropy => {
                            compare_all(Measure::BinaryCrossEntropy, scale, first, second)
                        }
                    });
                    for (gradient, values) in gradients.into_iter().zip([first, second]) {
                        let Some(gradient) = gradient else { continue };
                        // SAFETY: this run is the task's own, and it has copied its inputs there.
                        unsafe { gradient.write(start, values) };
                    }
                }
                // SAFETY: this run's place is the task's own.
                as_doubles(unsafe { sums.slice_mut(4 * run, 4) })[0] = sum;
            }
        });
        let loss: f64 = scratch.chunks_exact_mut(4).take(RUNS).map(|place| as_doubles(place)[0]).sum();
        // SAFETY: the tasks are done, and the contract lets no other operand overlap the totals.
        let totals = unsafe { cpu.view(totals).all_mut::<f64>() };
        totals[total::LOSS] += loss;
    }
}
