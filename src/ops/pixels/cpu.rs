//! On the CPU.

use candle_core::DType;

use super::Pixels;
use crate::backend::cpu::{CHUNK, CpuForm, Machine, vectorised};

impl CpuForm for Pixels<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { from, scale, shift, to } = *self;
        const SPAN: usize = CHUNK / 3 * 3;
        let bytes = from.dtype() == DType::U8;
        let area = to.dims()[1] * to.dims()[2];
        let [from, to] = cpu.views([from, to]);
        let [scale, shift] =
            [scale, shift].map(|three| std::array::from_fn::<f32, SPAN, _>(|i| three[i % 3]));
        vectorised!(cpu.ranges(to.len() / (3 * area), 3 * area), |images| {
            let mut buffer = [0.0; SPAN];
            for image in images.map(|image| image * 3 * area) {
                for offset in (0..3 * area).step_by(SPAN) {
                    let values = &mut buffer[..SPAN.min(3 * area - offset)];
                    if bytes {
                        let source = from.slice::<u8>(image + offset, values.len());
                        for (i, (value, &byte)) in values.iter_mut().zip(source).enumerate() {
                            *value = f32::from(byte) * scale[i] + shift[i];
                        }
                    } else {
                        let planes = from.slice::<f32>(image, 3 * area);
                        for (i, value) in values.iter_mut().enumerate() {
                            *value = planes[i % 3 * area + (offset + i) / 3];
                        }
                    }
                    // SAFETY: these images are the task's own.
                    unsafe { to.write(image + offset, values) };
                }
            }
        });
    }
}
