//! On the CPU.

#![allow(clippy::needless_range_loop, reason = "this form vectorises")]

use std::ops::Range;

use super::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::backend::cpu::sums::{SHORT_SUM, sum_rows};
use crate::backend::cpu::{ArrayView, CHUNK, CpuForm, Held, Machine, chunks, held, vectorised};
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

/// Calls a method for strips of channels that cover them all, with each strip's width and its first channel.
macro_rules! in_strips {
    ($channels:expr, [$($width:literal),*], $of:ident.$method:ident::<$held:ty>$arguments:tt) => {{
        let mut first = 0;
        $(for _ in 0..usize::div_euclid($channels - first, $width) {
            $of.$method::<$held, $width>(first, $arguments);
            first += $width;
        })*
    }};
}

/// The pixels under one window.
struct Under<'a> {
    x: ArrayView<'a>,
    /// Where the first pixel starts.
    start: usize,
    /// Down, then across.
    sides: [usize; 2],
    strides: [usize; 2],
    /// The first pixel's cell, in a window of this `size`.
    first_cell: usize,
    size: usize,
}

impl Under<'_> {
    /// Writes the largest value of `N` channels from `first`, and its cell, to the pixel that starts `at`.
    ///
    /// # Safety
    /// The caller must own that pixel.
    #[inline(always)]
    unsafe fn put_largest<T: Held, const N: usize>(
        &self,
        first: usize,
        ([y, choice], at): ([ArrayView; 2], usize),
    ) {
        let mut best = [f32::NEG_INFINITY; N];
        let mut chosen = [self.first_cell as u32; N];
        for i in 0..self.sides[0] {
            for j in 0..self.sides[1] {
                let cell = (self.first_cell + i * self.size + j) as u32;
                let start = self.start + first + i * self.strides[0] + j * self.strides[1];
                let pixel = self.x.slice::<T>(start, N);
                for lane in 0..N {
                    let value = pixel[lane].widen();
                    let wins = (value > best[lane]) | value.is_nan();
                    best[lane] = if wins { value } else { best[lane] };
                    chosen[lane] = if wins { cell } else { chosen[lane] };
                }
            }
        }
        // SAFETY: the caller's contract.
        let (values, cells) = unsafe { (y.slice_mut(at + first, N), choice.slice_mut(at + first, N)) };
        for lane in 0..N {
            values[lane] = T::restore(best[lane]);
        }
        for lane in 0..N {
            cells[lane] = chosen[lane] as u8;
        }
    }
}

impl CpuForm for MaxPool<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        held!(self.x, self.run(cpu));
    }
}

impl MaxPool<'_> {
    fn run<T: Held>(&self, cpu: Machine) {
        let Self { window, x, y, choice } = *self;
        let [height, width, rows, columns, channels] = extents(x, y);
        let [x, y, choice] = cpu.views([x, y, choice]);
        vectorised!(cpu.ranges(y.len() / (columns * channels), width * channels), |lines| {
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
                        start: corner * channels,
                        sides: [down.len(), across.len()],
                        strides: [width * channels, channels],
                        first_cell: down.start * window.size + across.start,
                        size: window.size,
                    };
                    let at = (line * columns + column) * channels;
                    // SAFETY: this line of the output is the task's own.
                    unsafe { in_strips!(channels, [16, 1], under.put_largest::<T>([y, choice], at)) };
                }
            }
        });
    }
}

/// The windows over one pixel.
struct Over<'a> {
    dy: ArrayView<'a>,
    choice: ArrayView<'a>,
    /// Where the first window's output starts.
    start: usize,
    /// Down, then across: the windows, the distance between their outputs, and what the pixel's cell falls by.
    sides: [usize; 2],
    strides: [usize; 2],
    falls: [usize; 2],
    /// The pixel's cell in the first window.
    first_cell: usize,
}

impl Over<'_> {
    /// Writes the gradient of `N` channels from `first` to the pixel that starts `at`.
    ///
    /// # Safety
    /// The caller must own that pixel.
    #[inline(always)]
    unsafe fn put_shares<T: Held, const N: usize>(&self, first: usize, (dx, at): (ArrayView, usize)) {
        let mut sums = [0.0; N];
        for i in 0..self.sides[0] {
            for j in 0..self.sides[1] {
                let cell = (self.first_cell - i * self.falls[0] - j * self.falls[1]) as u8;
                let start = self.start + first + i * self.strides[0] + j * self.strides[1];
                let shares = self.dy.slice::<T>(start, N);
                let chosen = self.choice.slice::<u8>(start, N);
                for lane in 0..N {
                    let share = shares[lane].widen();
                    sums[lane] += if chosen[lane] == cell { share } else { 0.0 };
                }
            }
        }
        // SAFETY: the caller's contract.
        let values = unsafe { dx.slice_mut(at + first, N) };
        for lane in 0..N {
            values[lane] = T::narrow(sums[lane]);
        }
    }
}

impl CpuForm for MaxPoolGradient<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        held!(self.dx, self.run(cpu));
    }
}

impl MaxPoolGradient<'_> {
    fn run<T: Held>(&self, cpu: Machine) {
        let Self { window, dy, choice, dx } = *self;
        let [height, width, rows, columns, channels] = extents(dx, dy);
        let [dy, choice, dx] = cpu.views([dy, choice, dx]);
        let across: Vec<_> = (0..width).map(|x| covering(window, x, columns)).collect();
        // A pixel that no window covers has no cell.
        let offset = |at: usize, first: usize| (at + window.padding).saturating_sub(first * window.stride);
        vectorised!(cpu.ranges(dx.len() / (width * channels), width * channels), |lines| {
            for line in lines {
                let image = line / height;
                let y = line % height;
                let down = covering(window, y, rows);
                for (x, across) in across.iter().enumerate() {
                    let over = Over {
                        dy,
                        choice,
                        start: ((image * rows + down.start) * columns + across.start) * channels,
                        sides: [down.len(), across.len()],
                        strides: [columns * channels, channels],
                        falls: [window.stride * window.size, window.stride],
                        first_cell: offset(y, down.start) * window.size + offset(x, across.start),
                    };
                    // SAFETY: this line of the output is the task's own.
                    unsafe {
                        in_strips!(
                            channels,
                            [64, 16, 1],
                            over.put_shares::<T>(dx, (line * width + x) * channels)
                        )
                    };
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
