//! On the CPU.

use super::{MOST_PAIRS, Rotate};
use crate::backend::cpu::{CpuForm, Machine, vectorised};

impl CpuForm for Rotate<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { frequencies, first, inverse, x, y } = *self;
        let batch = x.dims()[0];
        let steps = x.dims()[1];
        let width = x.width();
        let half = frequencies.len();
        let [x, y] = cpu.views([x, y]);
        // By position, so that its sines serve every head of every example.
        vectorised!(cpu.ranges(steps, batch * width), |positions| {
            let [mut sines, mut cosines] = [[0.0; MOST_PAIRS]; 2];
            let mut buffer = [0.0; 2 * MOST_PAIRS];
            for step in positions {
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let angle = (first + step) as f32 * frequency;
                    (sines[pair], cosines[pair]) = if inverse { -angle } else { angle }.sin_cos();
                }
                for row in (0..batch).map(|example| (example * steps + step) * width) {
                    for start in (row..row + width).step_by(2 * half) {
                        let head = &mut buffer[..2 * half];
                        x.read_into(start, head);
                        let (low, high) = head.split_at_mut(half);
                        for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(sines.iter().zip(&cosines)) {
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                        // SAFETY: these positions are the task's own, and it has copied the head.
                        unsafe { y.write(start, head) };
                    }
                }
            }
        });
    }
}
