//! On the CPU, down the image and then across it.

use super::Resample;
use crate::backend::Array;
use crate::backend::cpu::{CpuForm, Machine, math, vectorised};

fn row_len(images: &Array) -> usize {
    images.dims()[2] * images.width()
}

impl Resample<'_> {
    /// A row of the source, a blend of such rows, and a row of the result.
    fn worker_len(&self) -> usize {
        2 * row_len(self.from) + row_len(self.to)
    }
}

impl CpuForm for Resample<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        cpu.threads * self.worker_len()
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let Self { sampling, from, to } = *self;
        let channels = to.width();
        let [from_height, to_height] = [from, to].map(|images| images.dims()[1]);
        let [from_len, to_len] = [from, to].map(row_len);
        let mut across = Vec::new();
        for column in 0..to.dims()[2] {
            across.extend(
                sampling.sources(column, from.dims()[2]).map(|(source, weight)| (column, source, weight)),
            );
        }
        let [from, to] = cpu.views([from, to]);
        let rows = to.len() / to_len;
        vectorised!(cpu.ranges_with(scratch, self.worker_len(), rows, from_len + to_len), |buffer, rows| {
            let (source_row, rest) = buffer.split_at_mut(from_len);
            let (blend, result) = rest.split_at_mut(from_len);
            for row in rows {
                blend.fill(0.0);
                for (source, weight) in sampling.sources(row % to_height, from_height) {
                    let start = (row / to_height * from_height + source) * from_len;
                    math::add_scaled(blend, weight, from.read(start, source_row));
                }
                result.fill(0.0);
                for &(column, source, weight) in &across {
                    let pixel = &mut result[column * channels..][..channels];
                    math::add_scaled(pixel, weight, &blend[source * channels..]);
                }
                // SAFETY: these rows are the task's own, and the source lies elsewhere.
                unsafe { to.write(row * to_len, result) };
            }
        });
    }
}
