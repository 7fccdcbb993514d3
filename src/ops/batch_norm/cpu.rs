//! On the CPU. Each kernel is one loop over a span, whose choices are selections: a branch or a store in place
//! compiles to masked stores, which are slow on AMD's Zen 3.

#![allow(clippy::needless_range_loop, reason = "this form vectorises")]

use super::spans::{Spans, workspace};
use super::{Gate, Moments, Norm, NormBackward, NormGradient, NormGradientSums, Normalize, Statistics};
use crate::backend::cpu::{ArrayView, CpuForm, Held, Machine, held, math, vectorised};

impl CpuForm for Moments<'_> {
    fn cpu_workspace(&self, _: Machine) -> usize {
        workspace(self.x)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        held!(self.x, self.run(cpu, scratch));
    }
}

impl Moments<'_> {
    fn run<T: Held>(&self, cpu: Machine, scratch: &mut [f32]) {
        let spans = Spans::of(self.x);
        let x = cpu.view(self.x);
        spans.reduce(cpu, self.sums, scratch, &|range, sums| {
            let [mut pivot, mut first, mut second] = spans.buffers::<f32, 3>();
            vectorised!(cpu.level, {
                for group in Spans::groups(range) {
                    // Distances from the group's first span are small, so a large mean costs their sums nothing.
                    let start = group.start * spans.width;
                    let end = spans.total.min(group.end * spans.width);
                    let width = spans.width.min(end - start);
                    x.read_into(start, &mut pivot[..width]);
                    first.fill(0.0);
                    second.fill(0.0);
                    for (start, len) in spans.each(group) {
                        let x = spans.read::<T>(x, start, len);
                        let (pivot, first, second) = (&pivot[..len], &mut first[..len], &mut second[..len]);
                        for i in 0..len {
                            let distance = x[i].widen() - pivot[i];
                            first[i] += distance;
                            second[i] += distance * distance;
                        }
                    }
                    let whole = (end - start) / spans.width;
                    let rest = (end - start) % spans.width;
                    spans.fold(sums, width, |i| {
                        let count = (whole + usize::from(i < rest)) as f64;
                        let pivot = f64::from(pivot[i]);
                        let first = f64::from(first[i]);
                        (first + count * pivot, f64::from(second[i]) + pivot * (2.0 * first + count * pivot))
                    });
                }
            });
        });
    }
}

impl CpuForm for Statistics<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { sums, count, mean, variance } = *self;
        let (first, second) = cpu.view(sums).all::<f64>().split_at(mean.len());
        // SAFETY: there is one thread, and the contract lets no two operands overlap.
        let [means, variances] = [mean, variance].map(|row| unsafe { cpu.view(row).all_mut::<f32>() });
        for channel in 0..means.len() {
            let mean = first[channel] / count as f64;
            means[channel] = mean as f32;
            variances[channel] = math::relu((second[channel] / count as f64 - mean * mean) as f32);
        }
    }
}

/// A normalisation's constants, a span wide.
struct Constants {
    mean: Vec<f32>,
    inverse_deviation: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
}

impl Constants {
    fn new(cpu: Machine, spans: Spans, norm: Norm) -> Self {
        let [mean, variance, weight, bias] =
            [norm.mean, norm.variance, norm.weight, norm.bias].map(|row| cpu.view(row).all::<f32>());
        let inverse_deviation = spans.repeat(|c| 1.0 / (variance[c] + norm.epsilon).sqrt());
        let scale = spans.repeat(|c| weight[c] * inverse_deviation[c]);
        let shift = spans.repeat(|c| bias[c] - mean[c] * scale[c]);
        Self { mean: spans.repeat(|c| mean[c]), inverse_deviation, scale, shift }
    }
}

impl CpuForm for Normalize<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        held!(self.x, self.run(cpu));
    }
}

impl Normalize<'_> {
    fn run<T: Held>(&self, cpu: Machine) {
        let Self { x, norm, residual, relu, y } = *self;
        let spans = Spans::of(x);
        let Constants { scale, shift, .. } = &Constants::new(cpu, spans, norm);
        let [x, y] = cpu.views([x, y]);
        let residual = residual.map(|array| cpu.view(array));
        let floor = if relu { 0.0 } else { f32::NEG_INFINITY };
        vectorised!(cpu.ranges(spans.count(), spans.width), |range| {
            let [zeros, mut result] = spans.buffers::<T, 2>();
            for (start, len) in spans.each(range) {
                let x = spans.read::<T>(x, start, len);
                let addend = match residual {
                    Some(residual) => spans.read(residual, start, len),
                    None => &zeros[..len],
                };
                let (scale, shift, result) = (&scale[..len], &shift[..len], &mut result[..len]);
                for i in 0..len {
                    let value = x[i].widen() * scale[i] + shift[i] + addend[i].widen();
                    result[i] = T::narrow(if value < floor { floor } else { value });
                }
                // SAFETY: this span is the task's own, and its inputs have been read.
                unsafe { y.slice_mut(start, len) }.copy_from_slice(result);
            }
        });
    }
}

/// The inputs of both halves of the backward.
struct Backward<'call> {
    spans: Spans,
    constants: Constants,
    x: ArrayView<'call>,
    dy: ArrayView<'call>,
    output: Option<ArrayView<'call>>,
    /// What the output, or else `x`, is scaled and shifted by to be above zero where the gate is open.
    gate: [Vec<f32>; 2],
    is_always_open: bool,
}

impl<'call> Backward<'call> {
    fn new(cpu: Machine<'call>, of: NormBackward<'call>) -> Self {
        let spans = Spans::of(of.x);
        let constants = Constants::new(cpu, spans, of.norm);
        let (output, gate) = match of.gate {
            Gate::Output(y) => (Some(cpu.view(y)), [1.0, 0.0].map(|value| vec![value; spans.width])),
            _ => (None, [constants.scale.clone(), constants.shift.clone()]),
        };
        let is_always_open = matches!(of.gate, Gate::Open);
        Self { spans, constants, x: cpu.view(of.x), dy: cpu.view(of.dy), output, gate, is_always_open }
    }

    /// Shows `visit` each place in a span, with its gated gradient and its standardised input.
    #[inline(always)]
    fn each<T: Held>(&self, (start, len): (usize, usize), mut visit: impl FnMut(usize, f32, f32)) {
        let Self { spans, is_always_open, .. } = *self;
        let x = spans.read::<T>(self.x, start, len);
        let dy = spans.read::<T>(self.dy, start, len);
        let gate = match self.output {
            Some(view) => spans.read(view, start, len),
            None => x,
        };
        let (scale, shift) = (&self.gate[0][..len], &self.gate[1][..len]);
        let (mean, inverse) = (&self.constants.mean[..len], &self.constants.inverse_deviation[..len]);
        for i in 0..len {
            let is_open = (gate[i].widen() * scale[i] + shift[i] > 0.0) | is_always_open;
            let dy = dy[i].widen();
            visit(i, if is_open { dy } else { 0.0 }, (x[i].widen() - mean[i]) * inverse[i]);
        }
    }
}

impl CpuForm for NormGradientSums<'_> {
    fn cpu_workspace(&self, _: Machine) -> usize {
        workspace(self.0.x)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        held!(self.0.x, self.run(cpu, scratch));
    }
}

impl NormGradientSums<'_> {
    fn run<T: Held>(&self, cpu: Machine, scratch: &mut [f32]) {
        let backward = Backward::new(cpu, self.0);
        let spans = backward.spans;
        spans.reduce(cpu, self.0.sums, scratch, &|range, sums| {
            let [mut first, mut second] = spans.buffers::<f32, 2>();
            vectorised!(cpu.level, {
                for group in Spans::groups(range) {
                    first.fill(0.0);
                    second.fill(0.0);
                    for span @ (_, len) in spans.each(group) {
                        let (first, second) = (&mut first[..len], &mut second[..len]);
                        backward.each::<T>(
                            span,
                            #[inline(always)]
                            |i, g, standard| {
                                first[i] += g;
                                second[i] += g * standard;
                            },
                        );
                    }
                    spans.fold(sums, spans.width, |i| (first[i].into(), second[i].into()));
                }
            });
        });
    }
}

impl CpuForm for NormGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        held!(self.dx, self.run(cpu));
    }
}

impl NormGradient<'_> {
    fn run<T: Held>(&self, cpu: Machine) {
        let Self { of, count, dx, dresidual } = *self;
        let backward = Backward::new(cpu, of);
        let spans = backward.spans;
        let sums = cpu.view(of.sums).all::<f64>();
        let [first, second] =
            [0, spans.channels].map(|row| spans.repeat(|c| (sums[row + c] / count as f64) as f32));
        let dx = cpu.view(dx);
        let dresidual = dresidual.map(|array| cpu.view(array));
        vectorised!(cpu.ranges(spans.count(), spans.width), |range| {
            let [mut values, mut gated] = spans.buffers::<T, 2>();
            for span @ (start, len) in spans.each(range) {
                let (first, second, scale) =
                    (&first[..len], &second[..len], &backward.constants.scale[..len]);
                let (values, gated) = (&mut values[..len], &mut gated[..len]);
                backward.each::<T>(
                    span,
                    #[inline(always)]
                    |i, g, standard| {
                        values[i] = T::narrow(scale[i] * (g - first[i] - standard * second[i]));
                        gated[i] = T::restore(g);
                    },
                );
                // SAFETY: this span is the task's own, and its inputs have been read.
                unsafe { dx.slice_mut(start, len) }.copy_from_slice(values);
                if let Some(dresidual) = dresidual {
                    // SAFETY: as for `dx`.
                    unsafe { dresidual.slice_mut(start, len) }.copy_from_slice(gated);
                }
            }
        });
    }
}
