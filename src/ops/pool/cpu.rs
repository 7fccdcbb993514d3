//! On the CPU.

#![allow(clippy::needless_range_loop, reason = "this form vectorises")]

use std::ops::Range;

use super::{MaxPool, MaxPoolGradient, MeanPool, MeanPoolGradient};
use crate::backend::cpu::micro::unrolled;
use crate::backend::cpu::sums::{SHORT_SUM, sum_rows};
use crate::backend::cpu::{
    ArrayView, CHUNK, CpuForm, Held, Lanes, Machine, Register, chunks, held, in_registers, vectorised,
};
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
    /// What each channel is multiplied by to be compared.
    signs: &'a [f32],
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
    /// Writes the largest value of `N` registers of channels from `first`, and its cell, to the pixel that starts `at`.
    ///
    /// # Safety
    /// The processor must have `V`, and the caller must own that pixel.
    #[inline(always)]
    unsafe fn put_largest<T: Held, V: Register, const N: usize>(
        &self,
        first: usize,
        [y, choice]: [ArrayView; 2],
        at: usize,
    ) {
        let (step, len) = (Lanes::<V>::LEN, N * Lanes::<V>::LEN);
        // SAFETY: the caller's contract. Each register lies in a slice of `len`.
        unsafe {
            // A cell's number travels as an f32's bits.
            let (mut best, mut signs) = ([Lanes::<V>::splat(f32::NEG_INFINITY); N], [Lanes::splat(1.0); N]);
            let mut chosen = [Lanes::splat(f32::from_bits(self.first_cell as u32)); N];
            let own_signs = self.signs[first..][..len].as_ptr();
            unrolled!(n in 0..N, [0 1 2 3], { signs[n] = Lanes::load(own_signs.add(n * step)) });
            for i in 0..self.sides[0] {
                for j in 0..self.sides[1] {
                    let cell = Lanes::splat(f32::from_bits((self.first_cell + i * self.size + j) as u32));
                    let pixel = self
                        .x
                        .checked::<T>(self.start + first + i * self.strides[0] + j * self.strides[1], len);
                    unrolled!(n in 0..N, [0 1 2 3], {
                        let value = Lanes::load(pixel.add(n * step)) * signs[n];
                        chosen[n] = value.if_above(best[n], cell, chosen[n]);
                        best[n] = value.if_above(best[n], value, best[n]);
                    });
                }
            }
            let (values, cells) =
                (y.slice_mut::<T>(at + first, len), choice.slice_mut::<u8>(at + first, len));
            unrolled!(n in 0..N, [0 1 2 3], {
                (best[n] * signs[n]).store(values.as_mut_ptr().add(n * step));
                chosen[n].store_low_bytes(cells.as_mut_ptr().add(n * step));
            });
        }
    }

    /// The same for all its channels.
    #[inline(always)]
    unsafe fn put_all<T: Held, V: Register>(&self, outputs: [ArrayView; 2], at: usize) {
        let (channels, step) = (self.signs.len(), Lanes::<V>::LEN);
        let [fours, ones] = [4 * step, step].map(|len| channels / len * len);
        // SAFETY: as for `put_largest`.
        unsafe {
            for first in (0..fours).step_by(4 * step) {
                self.put_largest::<T, V, 4>(first, outputs, at);
            }
            for first in (fours..ones).step_by(step) {
                self.put_largest::<T, V, 1>(first, outputs, at);
            }
            for first in ones..channels {
                self.put_largest::<T, f32, 1>(first, outputs, at);
            }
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
        let Self { window, x, signs, y, choice } = *self;
        let [height, width, rows, columns, channels] = extents(x, y);
        let is_turned =
            |channel: usize| signs.is_some_and(|signs| cpu.view(signs).all::<f32>()[channel] < 0.0);
        let signs: &Vec<f32> =
            &(0..channels).map(|channel| if is_turned(channel) { -1.0 } else { 1.0 }).collect();
        let [x, y, choice] = cpu.views([x, y, choice]);
        cpu.ranges(y.len() / (columns * channels), width * channels, &|lines| {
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
                        signs,
                        start: corner * channels,
                        sides: [down.len(), across.len()],
                        strides: [width * channels, channels],
                        first_cell: down.start * window.size + across.start,
                        size: window.size,
                    };
                    let at = (line * columns + column) * channels;
                    // SAFETY: this line of the output is the task's own, and the register is the level's.
                    unsafe { in_registers!(cpu.level, |V| { under.put_all::<T, V>([y, choice], at) }) };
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
    unsafe fn put_shares<T: Held, const N: usize>(&self, first: usize, dx: ArrayView, at: usize) {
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

    /// The same for all its channels.
    #[inline(always)]
    unsafe fn put_all<T: Held>(&self, dx: ArrayView, at: usize, channels: usize) {
        let [wide, narrow] = [64, 16].map(|len| channels / len * len);
        // SAFETY: as for `put_shares`.
        unsafe {
            for first in (0..wide).step_by(64) {
                self.put_shares::<T, 64>(first, dx, at);
            }
            for first in (wide..narrow).step_by(16) {
                self.put_shares::<T, 16>(first, dx, at);
            }
            for first in narrow..channels {
                self.put_shares::<T, 1>(first, dx, at);
            }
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
                    unsafe { over.put_all::<T>(dx, (line * width + x) * channels, channels) };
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
