//! On the CPU.

use std::ops::Range;

use super::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::backend::cpu::sums::{SHORT_SUM, sum_rows};
use crate::backend::cpu::{ArrayView, CHUNK, CpuForm, Machine, chunks, vectorised};
use crate::backend::{Array, Window};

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

/// The pixels under one window.
struct Under<'a> {
    x: ArrayView<'a>,
    /// Down, then across.
    sides: [usize; 2],
    strides: [usize; 2],
    /// The first pixel's cell, in a window of this `size`.
    first_cell: usize,
    size: usize,
}

impl Under<'_> {
    /// Finds each channel's largest value and its cell, for `N` channels at a time, in registers.
    /// The first pixel's channels lie from `start`. Gives how many it has done.
    #[inline(always)]
    fn largest<const N: usize>(&self, start: usize, values: &mut [f32], cells: &mut [u8]) -> usize {
        let strips = values.as_chunks_mut::<N>().0.iter_mut().zip(cells.as_chunks_mut::<N>().0);
        for (strip, (values, cells)) in strips.enumerate() {
            let mut best = [f32::NEG_INFINITY; N];
            let mut chosen = [self.first_cell as u32; N];
            for i in 0..self.sides[0] {
                for j in 0..self.sides[1] {
                    let cell = (self.first_cell + i * self.size + j) as u32;
                    let pixel =
                        self.x.lanes::<N>(start + strip * N + i * self.strides[0] + j * self.strides[1]);
                    for lane in 0..N {
                        let wins = (pixel[lane] > best[lane]) | pixel[lane].is_nan();
                        best[lane] = if wins { pixel[lane] } else { best[lane] };
                        chosen[lane] = if wins { cell } else { chosen[lane] };
                    }
                }
            }
            *values = best;
            *cells = std::array::from_fn(|lane| chosen[lane] as u8);
        }
        values.len() / N * N
    }
}

impl CpuForm for MaxPool<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { window, x, y, choice } = *self;
        let [height, width, rows, columns, channels] = extents(x, y);
        let [x, y, choice] = cpu.views([x, y, choice]);
        vectorised!(cpu.ranges(y.len() / (columns * channels), width * channels), |lines| {
            let mut best = [0.0; CHUNK];
            for line in lines {
                let image = line / rows;
                let row = line % rows;
                let down = cells(window, row, height);
                let top = image * height + row * window.stride + down.start - window.padding;
                for column in 0..columns {
                    let across = cells(window, column, width);
                    let corner = top * width + column * window.stride + across.start - window.padding;
                    let under = Under {
                        x,
                        sides: [down.len(), across.len()],
                        strides: [width * channels, channels],
                        first_cell: down.start * window.size + across.start,
                        size: window.size,
                    };
                    for (channel, len) in chunks(0..channels) {
                        let at = (line * columns + column) * channels + channel;
                        let start = corner * channels + channel;
                        let best = &mut best[..len];
                        // SAFETY: this line of the output is the task's own.
                        let chosen = unsafe { choice.slice_mut::<u8>(at, len) };
                        let done = under.largest::<16>(start, best, chosen);
                        under.largest::<1>(start + done, &mut best[done..], &mut chosen[done..]);
                        // SAFETY: this line of the output is the task's own.
                        unsafe { y.write(at, best) };
                    }
                }
            }
        });
    }
}

impl CpuForm for MaxPoolGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { window, dy, choice, dx } = *self;
        let [height, width, rows, columns, channels] = extents(dx, dy);
        let [dy, choice, dx] = cpu.views([dy, choice, dx]);
        let across: Vec<_> = (0..width).map(|x| covering(window, x, columns)).collect();
        vectorised!(cpu.ranges(dx.len() / (width * channels), width * channels), |lines| {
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
                                let cell =
                                    (i * window.size + x + window.padding - column * window.stride) as u32;
                                let at = ((image * rows + row) * columns + column) * channels + channel;
                                let shares =
                                    dy.read(at, &mut buffer[..len]).iter().zip(choice.slice::<u8>(at, len));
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
    }
}

impl CpuForm for MeanPool<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        let Self { x, y } = *self;
        let images = y.height();
        let area = x.len() / y.len();
        let channels = y.width();
        let [x, y] = cpu.views([x, y]);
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
        let [dy, dx] = cpu.views([dy, dx]);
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
