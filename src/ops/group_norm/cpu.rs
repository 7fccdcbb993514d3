//! On the CPU.

use super::{COEFFICIENTS, GroupNorm, GroupNormGradient, Groups};
use crate::backend::Array;
use crate::backend::cpu::{CpuForm, Machine, as_doubles, cut, vectorised};

/// Narrow pixels are taken several at a time, in rows of up to this many elements.
const ROW: usize = 256;

/// The elements of a row: whole pixels, in a number that divides an image's.
fn row_width(of: Groups) -> usize {
    let channels = of.x.width();
    let pixels = (1..=ROW / channels).rfind(|&pixels| of.positions().is_multiple_of(pixels));
    pixels.unwrap_or(1) * channels
}

/// A bound on that which never falls as a size grows.
fn widest_row(of: Groups) -> usize {
    (of.positions() * of.x.width()).min(ROW).max(of.x.width())
}

/// Each image's rows are cut into this many runs, whose sums are added in order.
fn runs(of: Groups) -> usize {
    (of.positions() / 512).clamp(1, 16)
}

/// The f32 elements that hold one run's f64 sums.
fn run_len(of: Groups) -> usize {
    4 * widest_row(of) + 2
}

/// The runs' sums, the coefficients of each image's rows, and two rows for each worker.
fn pieces(cpu: Machine, of: Groups) -> [usize; 3] {
    let images = of.x.dims()[0];
    let row = widest_row(of);
    [images * runs(of) * run_len(of), images * COEFFICIENTS * row, 2 * cpu.threads * row]
}

/// One channel of one image.
#[derive(Clone, Copy)]
struct Sums {
    factor: f64,
    product: f64,
}

/// What gives a group's coefficients, from its index among all images' groups, and its channels' sums.
/// It hands each channel's coefficients, in order, to its last argument.
type Solve<'a> = &'a mut dyn FnMut(usize, &[Sums], &mut dyn FnMut([f64; COEFFICIENTS]));

/// The three steps. `out` may be `factor`.
fn run(cpu: Machine, of: Groups, factor: &Array, out: &Array, mut scratch: &mut [f32], solve: Solve) {
    let [sums, coefficients, rows] = cut(&mut scratch, pieces(cpu, of));
    add_up(cpu, of, factor, sums, rows);

    let channels = of.x.width();
    let width = row_width(of);
    let images = sums.chunks_exact_mut(runs(of) * run_len(of));
    let mut totals = Vec::with_capacity(channels);
    for (image, (sums, table)) in images.zip(coefficients.chunks_exact_mut(COEFFICIENTS * width)).enumerate()
    {
        totals.clear();
        totals.resize(channels, Sums { factor: 0.0, product: 0.0 });
        for run in sums.chunks_exact_mut(run_len(of)).map(as_doubles) {
            for place in 0..width {
                totals[place % channels].factor += run[place];
                totals[place % channels].product += run[width + place];
            }
        }
        let mut channel = 0;
        for (group, totals) in (image * channels / of.size()..).zip(totals.chunks(of.size())) {
            solve(group, totals, &mut |four| {
                for (row, value) in table.chunks_exact_mut(width).zip(four) {
                    row[channel..].iter_mut().step_by(channels).for_each(|place| *place = value as f32);
                }
                channel += 1;
            });
        }
    }
    apply(cpu, of, factor, coefficients, out, rows);
}

fn add_up(cpu: Machine, of: Groups, factor: &Array, sums: &mut [f32], rows: &mut [f32]) {
    let width = row_width(of);
    let height = of.positions() * of.x.width() / width;
    let runs = runs(of);
    let run_len = run_len(of);
    let [x, factor] = cpu.views([of.x, factor]);
    sums.fill(0.0);
    let sums = cpu.share(sums);
    let all_runs = sums.len() / run_len;
    vectorised!(cpu.ranges_with(rows, 2 * width, all_runs, height / runs * width), |buffer, own| {
        let (x_row, factor_row) = buffer.split_at_mut(width);
        for run in own {
            // SAFETY: this run is the task's own.
            let own_sums = as_doubles(unsafe { sums.slice_mut(run * run_len, run_len) });
            let (factors, products) = own_sums.split_at_mut(width);
            for row in height * run / runs..height * (run + 1) / runs {
                let terms = x.read(row * width, x_row).iter().zip(factor.read(row * width, factor_row));
                for ((sum, product), (&x, &factor)) in factors.iter_mut().zip(&mut *products).zip(terms) {
                    *sum += f64::from(factor);
                    *product += f64::from(factor) * f64::from(x);
                }
            }
        }
    });
}

fn apply(cpu: Machine, of: Groups, factor: &Array, coefficients: &[f32], out: &Array, rows: &mut [f32]) {
    let width = row_width(of);
    let height = of.positions() * of.x.width() / width;
    let [x, factor, out] = cpu.views([of.x, factor, out]);
    vectorised!(cpu.ranges_with(rows, 2 * width, of.x.len() / width, width), |buffer, own| {
        let (x_row, values) = buffer.split_at_mut(width);
        let values = &mut values[..width];
        for row in own {
            let table = &coefficients[row / height * COEFFICIENTS * width..];
            let [direct, mean, centred, shift] = [0, 1, 2, 3].map(|row| &table[row * width..][..width]);
            let x = &x.read(row * width, x_row)[..width];
            factor.read_into(row * width, values);
            for i in 0..width {
                values[i] = values[i] * direct[i] + (x[i] - mean[i]) * centred[i] + shift[i];
            }
            // SAFETY: these rows are the task's own, and it is done with its inputs there.
            unsafe { out.write(row * width, values) };
        }
    });
}

impl CpuForm for GroupNorm<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        pieces(cpu, self.of).iter().sum()
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { of, bias, epsilon, y } = *self;
        let count = (of.positions() * of.size()) as f64;
        let [weight, bias] = [of.weight, bias].map(|array| cpu.view(array).all::<f32>());
        let statistics = cpu.view(of.statistics);
        run(cpu, of, of.x, y, scratch, &mut |group, sums, give| {
            let mean = sums.iter().map(|sums| sums.factor).sum::<f64>() / count;
            let variance = sums.iter().map(|sums| sums.product).sum::<f64>() / count - mean * mean;
            let gain = (variance.abs() + f64::from(epsilon)).sqrt().recip();
            // SAFETY: no task is running, and the contract lets no other operand overlap the statistics.
            unsafe { statistics.write(2 * group, &[mean as f32, gain as f32]) };
            for channel in (group * sums.len() % weight.len()..).take(sums.len()) {
                give([0.0, mean, gain * f64::from(weight[channel]), bias[channel].into()]);
            }
        });
    }
}

impl CpuForm for GroupNormGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        pieces(cpu, self.of).iter().sum()
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { of, dy, dx, dweight, dbias } = *self;
        let count = (of.positions() * of.size()) as f64;
        let [weight, statistics] = [of.weight, of.statistics].map(|array| cpu.view(array).all::<f32>());
        // The weight's and the bias's.
        let mut gradients = vec![[0.0; 2]; weight.len()];
        run(cpu, of, dy, dx, scratch, &mut |group, sums, give| {
            let [mean, gain] = [0, 1].map(|figure| f64::from(statistics[2 * group + figure]));
            let channels = group * sums.len() % weight.len()..;
            // The means of the standardised values' gradient, and of its product with those values.
            let mut gradient = 0.0;
            let mut along = 0.0;
            for (channel, sums) in channels.clone().zip(sums) {
                let by_unit = gain * (sums.product - mean * sums.factor);
                gradients[channel][0] += by_unit;
                gradients[channel][1] += sums.factor;
                gradient += f64::from(weight[channel]) * sums.factor / count;
                along += f64::from(weight[channel]) * by_unit / count;
            }
            for channel in channels.take(sums.len()) {
                give([gain * f64::from(weight[channel]), mean, -gain * gain * along, -gain * gradient]);
            }
        });
        for (which, out) in [dweight, dbias].into_iter().enumerate() {
            let Some(out) = out else { continue };
            // SAFETY: the tasks are done, and the contract lets no other operand overlap this one.
            let out = unsafe { cpu.view(out).all_mut::<f32>() };
            out.iter_mut().zip(&gradients).for_each(|(out, both)| *out += both[which] as f32);
        }
    }
}
