//! On the CPU.

use super::{Attend, AttendGradient, Attention};
use crate::backend::cpu::{ArrayView, CpuForm, Machine, cut, math, vectorised};

/// An [`Attention`], for threads.
struct AttentionViews<'a> {
    steps: usize,
    rows: usize,
    inner: usize,
    width: usize,
    query: ArrayView<'a>,
    keys: ArrayView<'a>,
    values: ArrayView<'a>,
    weights: ArrayView<'a>,
    score: &'a [f32],
    mask: &'a [u32],
}

impl<'a> AttentionViews<'a> {
    fn new(cpu: Machine<'a>, of: Attention<'a>) -> Self {
        let [query, keys, values, weights] = cpu.views([of.query, of.keys, of.values, of.weights]);
        let steps = of.weights.width();
        let rows = of.query.height();
        let inner = of.query.width();
        let width = of.values.width();
        let score = cpu.view(of.score).all();
        let mask = cpu.view(of.mask).all();
        Self { steps, rows, inner, width, query, keys, values, weights, score, mask }
    }

    /// The steps of `row` that are not masked, each with its row in the keys and values.
    #[inline(always)]
    fn live(&self, row: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.steps).map(move |step| (step, step * self.rows + row)).filter(|&(_, at)| self.mask[at] != 0)
    }

    /// `tanh(key + query)`
    #[inline(always)]
    fn features(&self, at: usize, query: &[f32], out: &mut [f32]) {
        self.keys.prefetch((at + self.rows) * self.inner, self.inner);
        self.keys.read_into(at * self.inner, out);
        out.iter_mut().zip(query).for_each(|(out, query)| *out = math::tanh(*out + query));
    }

    /// A worker's buffers, cut from its scratch.
    fn buffers<'s>(&self, mut scratch: &'s mut [f32]) -> [&'s mut [f32]; 7] {
        cut(&mut scratch, buffer_sizes(self.inner, self.width, self.steps))
    }
}

/// A worker's buffers: four as wide as a key, two as wide as a value, and one for the steps.
fn buffer_sizes(inner: usize, width: usize, steps: usize) -> [usize; 7] {
    [inner, inner, inner, inner, width, width, steps]
}

fn thread_workspace(of: Attention) -> usize {
    buffer_sizes(of.query.width(), of.values.width(), of.weights.width()).iter().sum()
}

impl CpuForm for Attend<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        cpu.threads * thread_workspace(self.of)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { of, context } = *self;
        let of = AttentionViews::new(cpu, of);
        let context = cpu.view(context);
        let row_len = of.steps * (of.inner + of.width);
        vectorised!(cpu.ranges_with(scratch, thread_workspace(self.of), of.rows, row_len), |buffer, rows| {
            let [query, features, _, _, value, sum, _] = of.buffers(buffer);
            for row in rows {
                // SAFETY: this row is the task's own.
                let weights = unsafe { of.weights.slice_mut::<f32>(row * of.steps, of.steps) };
                of.query.read_into(row * of.inner, query);
                weights.fill(f32::NEG_INFINITY);
                for (step, at) in of.live(row) {
                    of.features(at, query, features);
                    weights[step] = math::dot(features, of.score);
                }
                // With every step masked, a finite top makes every weight zero.
                let top = math::max(weights).max(f32::MIN);
                weights.iter_mut().for_each(|weight| *weight = math::exp(*weight - top));
                let total = math::sum(weights);
                sum.fill(0.0);
                for (step, at) in of.live(row) {
                    weights[step] /= total;
                    math::add_scaled(sum, weights[step], of.values.read(at * of.width, value));
                }
                // SAFETY: this row is the task's own.
                unsafe { context.write(row * of.width, sum) };
            }
        });
    }
}

impl CpuForm for AttendGradient<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        cpu.threads * thread_workspace(self.of)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { of, dcontext, dquery, dscore, dkeys, dvalues } = *self;
        let of = AttentionViews::new(cpu, of);
        let [dcontext, dquery, dscore] = cpu.views([dcontext, dquery, dscore]);
        let [dkeys, dvalues] = [dkeys, dvalues].map(|sum| sum.map(|array| cpu.view(array)));
        let row_len = of.steps * (of.inner + of.width);
        vectorised!(cpu.ranges_with(scratch, thread_workspace(self.of), of.rows, row_len), |buffer, rows| {
            let [query, features, query_sum, score_sum, value, incoming, dweights] = of.buffers(buffer);
            for row in rows {
                let weights = of.weights.slice::<f32>(row * of.steps, of.steps);
                dcontext.read_into(row * of.width, incoming);
                let mut expected = 0.0;
                for (step, at) in of.live(row) {
                    dweights[step] = math::dot(incoming, of.values.read(at * of.width, value));
                    expected += weights[step] * dweights[step];
                    if let Some(dvalues) = dvalues {
                        // SAFETY: every step of this row is the task's own.
                        let sum = unsafe { dvalues.slice_mut(at * of.width, of.width) };
                        math::add_scaled(sum, weights[step], incoming);
                    }
                }
                of.query.read_into(row * of.inner, query);
                query_sum.fill(0.0);
                score_sum.fill(0.0);
                for (step, at) in of.live(row) {
                    let dscore = weights[step] * (dweights[step] - expected);
                    of.features(at, query, features);
                    math::add_scaled(score_sum, dscore, features);
                    features
                        .iter_mut()
                        .zip(of.score)
                        .for_each(|(f, score)| *f = dscore * score * (1.0 - *f * *f));
                    math::add(query_sum, features);
                    if let Some(dkeys) = dkeys {
                        // SAFETY: every step of this row is the task's own.
                        unsafe { math::add(dkeys.slice_mut(at * of.inner, of.inner), features) };
                    }
                }
                // SAFETY: this row is the task's own.
                unsafe {
                    dquery.write(row * of.inner, query_sum);
                    dscore.write(row * of.inner, score_sum);
                }
            }
        });
    }
}
