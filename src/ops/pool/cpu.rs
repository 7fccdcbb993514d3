//! On the CPU.

use std::ops::Range;

use super::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::backend::cpu::sums::{SHORT_SUM, sum_rows};
use crate::backend::cpu::{CHUNK, Machine, chunks, vectorised};
use crate::backend::{Array, CpuForm, Window};

/// The window's cells that lie inside an axis of `length`, at `position`.
fn cells(window: Window, position: usize, length: usize) -> Range<usize> {
    let start = position * window.stride;
    window.padding.saturating_sub(start)..window.size.min(length + window.padding - start)
}

/// The positions, of `count`, whose window covers cell `at` of an axis.
fn covering(window: Window, at: usize, count: usize) -> Range<usize> {
    let padded = at + window.padding;
    (padded + 1).saturating_sub(window.size).div_ceil(window.stride)..count.min(padded / window.stride + 1)
}

/// The heights and widths of the input and the output, and the channels.
fn extents(x: &Array, y: &Array) -> [usize; 5] {
    [x.dims()[1], x.dims()[2], y.dims()[1], y.dims()[2], x.width()]
}

impl CpuForm for MaxPool<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { window, x, y, choice } = *self;
        let [height, width, rows, columns, channels] = extents(x, y);
        let x = cpu.view(x);
        let y = cpu.view(y);
        let choice = cpu.view(choice);
        cpu.ranges(y.len() / (columns * channels), width * channels, &|lines| {
            vectorised!(cpu.level, {
                let mut buffer = [0.0; CHUNK];
                let mut best = [0.0; CHUNK];
                let mut chosen = [0u32; CHUNK];
                for line in lines {
                    let image = line / rows;
                    let row = line % rows;
                    for column in 0..columns {
                        let down = cells(window, row, height);
                        let across = cells(window, column, width);
                        for (channel, len) in chunks(0..channels) {
                            let best = &mut best[..len];
                            let chosen = &mut chosen[..len];
                            best.fill(f32::NEG_INFINITY);
                            chosen.fill((down.start * window.size + across.start) as u32);
                            for i in down.clone() {
                                for j in across.clone() {
                                    let top = image * height + row * window.stride + i - window.padding;
                                    let pixel = top * width + column * window.stride + j - window.padding;
                                    let values = x.read(pixel * channels + channel, &mut buffer[..len]);
                                    for ((&value, best), chosen) in
                                        values.iter().zip(&mut *best).zip(&mut *chosen)
                                    {
                                        let wins = (value > *best) | value.is_nan();
                                        *best = if wins { value } else { *best };
                                        *chosen = if wins { (i * window.size + j) as u32 } else { *chosen };
                                    }
                                }
                            }
                            let at = (line * columns + column) * channels + channel;
                            // SAFETY: this line of the output is the task's own.
                            unsafe { y.write(at, best) };
                            // SAFETY: this line of the output is the task's own.
                            let cells = unsafe { choice.slice_mut::<u8>(at, len) };
                            cells.iter_mut().zip(chosen).for_each(|(to, cell)| *to = *cell as u8);
                        }
                    }
                }
            });
        });
    }
}

impl CpuForm for MaxPoolGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { window, dy, choice, dx } = *self;
        let [height, width, rows, columns, channels] = extents(dx, dy);
        let dy = cpu.view(dy);
        let choice = cpu.view(choice);
        let dx = cpu.view(dx);
        let across: Vec<_> = (0..width).map(|x| covering(window, x, columns)).collect();
        cpu.ranges(dx.len() / (width * channels), width * channels, &|lines| {
            vectorised!(cpu.level, {
                let mut buffer = [0.0; CHUNK];
                let mut sums = [0.0; CHUNK];
                for line in lines {
                    let image = line / height;
                    let y = line % height;
                    let down = covering(window, y, rows);
                    for (x, across) in across.iter().enumerate() {
                        for (channel, len) in chunks(0..channels) {
                            let sums = &mut sums[..len];
                            sums.fill(0.0);
                            for row in down.clone() {
                                for column in across.clone() {
                                    let i = y + window.padding - row * window.stride;
                                    let cell = (i * window.size + x + window.padding - column * window.stride)
                                        as u32;
                                    let at = ((image * rows + row) * columns + column) * channels + channel;
                                    let shares = dy
                                        .read(at, &mut buffer[..len])
                                        .iter()
                                        .zip(choice.slice::<u8>(at, len));
                                    for (sum, (&share, &chosen)) in sums.iter_mut().zip(shares) {
                                        *sum += if u32::from(chosen) == cell { share } else { 0.0 };
                                    }
                                }
                            }
                            // SAFETY: this line of the output is the task's own.
                            unsafe { dx.write((line * width + x) * channels + channel, sums) };
                        }
                    }
                }
            });
        });
    }
}

impl CpuForm for MeanPool<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { x, y } = *self;
        let images = y.height();
        let area = x.len() / y.len();
        let channels = y.width();
        let x = cpu.view(x);
        let y = cpu.view(y);
        cpu.ranges(images, area * channels, &|images| {
            for image in images {
                for (channel, len) in chunks(0..channels) {
                    let starts = (image * area..(image + 1) * area).map(|pixel| pixel * channels + channel);
                    let means =
                        sum_rows(x, starts, len, area > SHORT_SUM).map(|sum| (sum / area as f64) as f32);
                    // SAFETY: these images are the task's own.
                    unsafe { y.write(image * channels + channel, &means[..len]) };
                }
            }
        });
    }
}

impl CpuForm for MeanPoolGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { dy, dx } = *self;
        let images = dy.height();
        let area = dx.len() / dy.len();
        let channels = dy.width();
        let dy = cpu.view(dy);
        let dx = cpu.view(dx);
        cpu.ranges(images, area * channels, &|images| {
            let mut buffer = [0.0; CHUNK];
            for image in images {
                for (channel, len) in chunks(0..channels) {
                    dy.read_into(image * channels + channel, &mut buffer[..len]);
                    let shares = buffer.map(|gradient| gradient / area as f32);
                    for pixel in image * area..(image + 1) * area {
                        // SAFETY: these images are the task's own.
                        unsafe { dx.write(pixel * channels + channel, &shares[..len]) };
                    }
                }
            }
        });
    }
}
