//! On the CPU.

use super::spans::{Spans, workspace};
use super::{Gate, Moments, Norm, NormBackward, NormGradient, NormGradientSums, Normalize, Statistics};
use crate::backend::cpu::{ArrayView, CpuForm, Machine, math, vectorised};

impl CpuForm for Moments<'_> {
    fn cpu_workspace(&self, _: Machine) -> usize {
        workspace(self.x)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { x, sums } = *self;
        let spans = Spans::of(x);
        let x = cpu.view(x);
        spans.reduce(cpu, sums, scratch, &|group, sums| {
            vectorised!(cpu.level, {
                // Distances from the group's first span are small, so a large mean costs their sums nothing.
                let [mut pivot, mut first, mut second, mut buffer] = [(); 4].map(|()| spans.buffer());
                let start = group.start * spans.width;
                let end = spans.total.min(group.end * spans.width);
                let width = spans.width.min(end - start);
                x.read_into(start, &mut pivot[..width]);
                for (start, len) in spans.each(group) {
                    let values = x.read(start, &mut buffer[..len]);
                    for (((value, pivot), first), second) in
                        values.iter().zip(&pivot).zip(&mut first).zip(&mut second)
                    {
                        let distance = value - pivot;
                        *first += distance;
                        *second += distance * distance;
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

    /// Each of `x`, normalised.
    #[inline(always)]
    fn apply(&self, x: &[f32]) -> impl Iterator<Item = f32> {
        x.iter().zip(&self.scale).zip(&self.shift).map(|((x, scale), shift)| x * scale + shift)
    }
}

/// No loop here makes a choice in place: that compiles to masked stores, which are slow on AMD's Zen 3.
#[inline(always)]
fn fill(to: &mut [f32], values: impl Iterator<Item = f32>) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to = value);
}

impl CpuForm for Normalize<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { x, norm, residual, relu, y } = *self;
        let spans = Spans::of(x);
        let constants = Constants::new(cpu, spans, norm);
        let x = cpu.view(x);
        let residual = residual.map(|array| cpu.view(array));
        let y = cpu.view(y);
        vectorised!(cpu.ranges(spans.count(), spans.width), |range| {
            let [mut buffer, mut addend, mut result] = [(); 3].map(|()| spans.buffer());
            for (start, len) in spans.each(range) {
                let result = &mut result[..len];
                [x, y].into_iter().chain(residual).for_each(|array| spans.prefetch(array, start));
                let normal = constants.apply(x.read(start, &mut buffer[..len]));
                let finish = |value| if relu { math::relu(value) } else { value };
                match residual.map(|residual| residual.read(start, &mut addend[..len])) {
                    Some(residual) => fill(result, normal.zip(residual).map(|(a, b)| finish(a + b))),
                    None => fill(result, normal.map(finish)),
                }
                // SAFETY: this span is the task's own, and its inputs have been read.
                unsafe { y.write(start, result) };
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
    gated: bool,
}

impl<'call> Backward<'call> {
    fn new(cpu: Machine<'call>, of: NormBackward<'call>) -> Self {
        let spans = Spans::of(of.x);
        let output = if let Gate::Output(y) = of.gate { Some(cpu.view(y)) } else { None };
        let constants = Constants::new(cpu, spans, of.norm);
        let gated = !matches!(of.gate, Gate::Open);
        Self { spans, constants, x: cpu.view(of.x), dy: cpu.view(of.dy), output, gated }
    }

    /// One span's gated gradient and standardised input. Both are copies, so its inputs may then be overwritten.
    #[inline(always)]
    fn terms<'a>(
        &self,
        start: usize,
        len: usize,
        buffers: &'a mut [Vec<f32>; 4],
    ) -> (&'a [f32], &'a mut [f32]) {
        let [g, standard, x, dy] = buffers.each_mut().map(|buffer| &mut buffer[..len]);
        [self.x, self.dy].into_iter().chain(self.output).for_each(|input| self.spans.prefetch(input, start));
        let x = self.x.read(start, x);
        let dy = self.dy.read(start, dy);
        let pass = |(gate, &dy): (f32, &f32)| if gate > 0.0 { dy } else { 0.0 };
        match self.output {
            Some(output) => fill(g, output.read(start, standard).iter().copied().zip(dy).map(pass)),
            None if self.gated => fill(g, self.constants.apply(x).zip(dy).map(pass)),
            None => g.copy_from_slice(dy),
        }
        let Constants { mean, inverse_deviation, .. } = &self.constants;
        for (((standard, x), mean), inverse) in standard.iter_mut().zip(x).zip(mean).zip(inverse_deviation) {
            *standard = (x - mean) * inverse;
        }
        (g, standard)
    }
}

impl CpuForm for NormGradientSums<'_> {
    fn cpu_workspace(&self, _: Machine) -> usize {
        workspace(self.0.x)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let of = self.0;
        let backward = Backward::new(cpu, of);
        let spans = backward.spans;
        spans.reduce(cpu, of.sums, scratch, &|group, sums| {
            vectorised!(cpu.level, {
                let mut buffers = [(); 4].map(|()| spans.buffer());
                let mut first = spans.buffer();
                let mut second = spans.buffer();
                for (start, len) in spans.each(group) {
                    let (g, standard) = backward.terms(start, len, &mut buffers);
                    for (((g, standard), first), second) in
                        g.iter().zip(&*standard).zip(&mut first).zip(&mut second)
                    {
                        *first += g;
                        *second += g * standard;
                    }
                }
                spans.fold(sums, spans.width, |i| (first[i].into(), second[i].into()));
            });
        });
    }
}

impl CpuForm for NormGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { of, count, dx, dresidual } = *self;
        let backward = Backward::new(cpu, of);
        let spans = backward.spans;
        let sums = cpu.view(of.sums).all::<f64>();
        let [first, second] =
            [0, spans.channels].map(|row| spans.repeat(|c| (sums[row + c] / count as f64) as f32));
        let dx = cpu.view(dx);
        let dresidual = dresidual.map(|array| cpu.view(array));
        vectorised!(cpu.ranges(spans.count(), spans.width), |range| {
            let mut buffers = [(); 4].map(|()| spans.buffer());
            for (start, len) in spans.each(range) {
                [dx].into_iter().chain(dresidual).for_each(|output| spans.prefetch(output, start));
                let (g, values) = backward.terms(start, len, &mut buffers);
                let constants = first.iter().zip(&second).zip(&backward.constants.scale);
                for ((value, g), ((first, second), scale)) in values.iter_mut().zip(g).zip(constants) {
                    *value = scale * (g - first - *value * second);
                }
                // SAFETY: this span is the task's own, and its inputs have been read.
                unsafe { dx.write(start, values) };
                if let Some(dresidual) = dresidual {
                    // SAFETY: as for `dx`.
                    unsafe { dresidual.write(start, g) };
                }
            }
        });
    }
}
