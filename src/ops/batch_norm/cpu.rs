//! On the CPU. No product is fused with a sum, so a value's bits do not depend on its column.

use super::spans::{Column, Kernel, Spans, workspace};
use super::{Gate, Moments, Norm, NormBackward, NormGradient, NormGradientSums, Normalize, Statistics};
use crate::backend::cpu::{ArrayView, CpuForm, Held, Lanes, Machine, Register, held, math};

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
        let kernel = &Distances(cpu.view(self.x));
        Spans::of(self.x).reduce::<T, 3>(
            cpu,
            (self.sums, scratch),
            kernel,
            |[pivot, first, second], count| {
                [first + count * pivot, second + pivot * (2.0 * first + count * pivot)]
            },
        );
    }
}

/// Gives a column's first value, and the sums of the distances from it and of their squares.
/// Those are small, so a large mean costs them nothing.
struct Distances<'call>(ArrayView<'call>);

impl Kernel<3> for Distances<'_> {
    #[inline(always)]
    fn run<T: Held, V: Register>(&self, column: Column<V>) -> [Lanes<V>; 3] {
        let pivot = column.read::<T>(self.0, 0);
        let [mut first, mut second] = [column.splat(0.0); 2];
        for row in column.rows() {
            let distance = column.read::<T>(self.0, row) - pivot;
            first = first + distance;
            second = second + distance * distance;
        }
        [pivot, first, second]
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
        let kernel = Forward {
            constants: Constants::new(cpu, spans, norm),
            x: cpu.view(x),
            residual: residual.map(|array| cpu.view(array)),
            floor: if relu { 0.0 } else { f32::NEG_INFINITY },
            y: cpu.view(y),
        };
        spans.map::<T>(cpu, &kernel);
    }
}

struct Forward<'call> {
    constants: Constants,
    x: ArrayView<'call>,
    residual: Option<ArrayView<'call>>,
    floor: f32,
    y: ArrayView<'call>,
}

impl Kernel<0> for Forward<'_> {
    #[inline(always)]
    fn run<T: Held, V: Register>(&self, column: Column<V>) -> [Lanes<V>; 0] {
        let Self { ref constants, x, residual, floor, y } = *self;
        let (scale, shift) = (column.constant(&constants.scale), column.constant(&constants.shift));
        let floor = column.splat(floor);
        for row in column.rows() {
            let mut value = column.read::<T>(x, row) * scale + shift;
            if let Some(residual) = residual {
                value = value + column.read::<T>(residual, row);
            }
            column.write::<T>(y, row, value.if_above(floor, value, floor));
        }
        []
    }
}

/// The inputs of both halves of the backward.
struct Backward<'call> {
    constants: Constants,
    x: ArrayView<'call>,
    dy: ArrayView<'call>,
    output: Option<ArrayView<'call>>,
    /// What the output, or else `x`, is scaled and shifted by to be above zero where the gate is open.
    gate: [Vec<f32>; 2],
}

impl<'call> Backward<'call> {
    fn new(cpu: Machine<'call>, of: NormBackward<'call>) -> Self {
        let spans = Spans::of(of.x);
        let constants = Constants::new(cpu, spans, of.norm);
        let same = |values: [f32; 2]| values.map(|value| vec![value; spans.width]);
        let (output, gate) = match of.gate {
            Gate::Open => (None, same([0.0, 1.0])),
            Gate::Recomputed => (None, [constants.scale.clone(), constants.shift.clone()]),
            Gate::Output(y) => (Some(cpu.view(y)), same([1.0, 0.0])),
        };
        Self { constants, x: cpu.view(of.x), dy: cpu.view(of.dy), output, gate }
    }

    /// Shows `visit` each row of a column, with its gated gradient and its standardised input.
    #[inline(always)]
    fn each<T: Held, V: Register>(
        &self,
        column: Column<V>,
        mut visit: impl FnMut(usize, Lanes<V>, Lanes<V>),
    ) {
        let Self { ref constants, x, dy, output, ref gate } = *self;
        let (scale, shift) = (column.constant(&gate[0]), column.constant(&gate[1]));
        let (mean, inverse) =
            (column.constant(&constants.mean), column.constant(&constants.inverse_deviation));
        let zero = column.splat(0.0);
        for row in column.rows() {
            let x = column.read::<T>(x, row);
            let gate = match output {
                Some(output) => column.read::<T>(output, row),
                None => x,
            };
            visit(
                row,
                (gate * scale + shift).if_above(zero, column.read::<T>(dy, row), zero),
                (x - mean) * inverse,
            );
        }
    }
}

/// Gives a column's two sums.
impl Kernel<2> for Backward<'_> {
    #[inline(always)]
    fn run<T: Held, V: Register>(&self, column: Column<V>) -> [Lanes<V>; 2] {
        let mut sums = [column.splat(0.0); 2];
        self.each::<T, V>(
            column,
            #[inline(always)]
            |_, g, standard| sums = [sums[0] + g, sums[1] + g * standard],
        );
        sums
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
        let kernel = &Backward::new(cpu, self.0);
        Spans::of(self.0.x).reduce::<T, 2>(cpu, (self.0.sums, scratch), kernel, |sums, _| sums);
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
        let spans = Spans::of(of.x);
        let sums = cpu.view(of.sums).all::<f64>();
        let kernel = InputGradient {
            backward: Backward::new(cpu, of),
            means: [0, spans.channels].map(|row| spans.repeat(|c| (sums[row + c] / count as f64) as f32)),
            dx: cpu.view(dx),
            dresidual: dresidual.map(|array| cpu.view(array)),
        };
        spans.map::<T>(cpu, &kernel);
    }
}

struct InputGradient<'call> {
    backward: Backward<'call>,
    /// Of the two sums' terms.
    means: [Vec<f32>; 2],
    dx: ArrayView<'call>,
    dresidual: Option<ArrayView<'call>>,
}

impl Kernel<0> for InputGradient<'_> {
    #[inline(always)]
    fn run<T: Held, V: Register>(&self, column: Column<V>) -> [Lanes<V>; 0] {
        let Self { ref backward, ref means, dx, dresidual } = *self;
        let (first, second) = (column.constant(&means[0]), column.constant(&means[1]));
        let scale = column.constant(&backward.constants.scale);
        backward.each::<T, V>(
            column,
            #[inline(always)]
            |row, g, standard| {
                column.write::<T>(dx, row, scale * (g - first - standard * second));
                if let Some(dresidual) = dresidual {
                    column.write::<T>(dresidual, row, g);
                }
            },
        );
        []
    }
}
