//! The loops that take a rectangle's channels to points and back.
//!
//! A check for each vector would cost more than its arithmetic. So each side is checked once, when it is made.

use std::marker::PhantomData;

use super::transform::Map;
use super::{INPUTS, Method};
use crate::backend::cpu::micro::STRIP;
use crate::backend::cpu::{ArrayView, Held, Lanes, Level, Register, in_registers};

/// Some channels of a tile's pixels, or of a filter's taps.
#[derive(Clone, Copy)]
pub(super) struct Rectangle<'a, T> {
    corner: *mut T,
    /// Down, then across.
    strides: [usize; 2],
    /// A byte for each row, with a bit for each of its pixels that lies inside the image.
    inside: u64,
    len: usize,
    memory: PhantomData<&'a T>,
}

/// An array's rows or its columns: how many, how far apart, and the rectangle's first, which may have wrapped.
pub(super) struct Side {
    pub len: usize,
    pub stride: usize,
    pub first: usize,
}

impl Side {
    /// A one for each of the rectangle's that exists, `spacing` bits apart.
    #[inline(always)]
    fn marks(&self, spacing: usize) -> u64 {
        (0..INPUTS).map(|step| u64::from(self.first.wrapping_add(step) < self.len) << (step * spacing)).sum()
    }
}

impl<'a, T: Held> Rectangle<'a, T> {
    /// Of `len` channels, in the array whose first pixel has them at `start`.
    #[inline(always)]
    pub(super) fn new(view: ArrayView<'a>, start: usize, [down, across]: [Side; 2], len: usize) -> Self {
        let last = (down.len - 1) * down.stride + (across.len - 1) * across.stride;
        let offset =
            down.first.wrapping_mul(down.stride).wrapping_add(across.first.wrapping_mul(across.stride));
        Self {
            corner: view.checked::<T>(start, last + len).wrapping_add(offset),
            strides: [down.stride, across.stride],
            inside: down.marks(8) * across.marks(1),
            len,
            memory: PhantomData,
        }
    }

    /// One that reads as zeros.
    pub(super) fn emptied(self) -> Self {
        Self { inside: 0, ..self }
    }

    #[inline(always)]
    fn at(self, row: usize, column: usize, channel: usize) -> Option<*mut T> {
        let start = self.corner.wrapping_add(row * self.strides[0] + column * self.strides[1] + channel);
        if self.inside >> (8 * row + column) & 1 == 1 { Some(start) } else { None }
    }

    /// Nine taps that lie a stride apart.
    pub(super) fn of_taps(view: ArrayView<'a>, (start, stride): (usize, usize), len: usize) -> Self {
        Self::new(view, start, [3 * stride, stride].map(|stride| Side { len: 3, stride, first: 0 }), len)
    }
}

/// Some channels at each point.
#[derive(Clone, Copy)]
pub(super) struct Points<'a> {
    level: Level,
    method: Method,
    start: *mut f32,
    stride: usize,
    /// In whole strips.
    pub len: usize,
    memory: PhantomData<&'a f32>,
}

impl<'a> Points<'a> {
    pub(super) fn new(
        method: Method,
        view: ArrayView<'a>,
        (start, stride): (usize, usize),
        len: usize,
    ) -> Self {
        assert!(len.is_multiple_of(STRIP) && view.is_output());
        assert!(method == Method::Square || view.level().pairs_in_registers());
        let start = view.checked(start, (method.points() - 1) * stride + len);
        Self { level: view.level(), method, start, stride, len, memory: PhantomData }
    }

    #[inline(always)]
    fn at(self, row: usize, column: usize, channel: usize) -> *mut f32 {
        self.start.wrapping_add((row * INPUTS + column) * self.stride + channel)
    }

    /// Maps a rectangle to the points. In pairs, the second gives their high halves.
    ///
    /// # Safety
    /// The caller must own the points.
    pub(super) unsafe fn fill<M: Map, T: Held>(self, halves: [Rectangle<T>; 2]) {
        assert!(halves.iter().all(|half| half.len == self.len));
        // SAFETY: the caller's contract. Both sides have been checked, and the register is the level's.
        unsafe { in_registers!(self.level, |V| { self.fill_in::<V, M, T>(halves) }) }
    }

    #[inline(always)]
    unsafe fn fill_in<V: Register, M: Map, T: Held>(self, [low, high]: [Rectangle<T>; 2]) {
        // SAFETY: see `fill`.
        unsafe {
            let zero = Lanes::<V>::splat(0.0);
            for channel in (0..self.len).step_by(Lanes::<V>::LEN) {
                macro_rules! map {
                    ($method:ident, $half:ident, |$row:ident, $column:ident, $lanes:ident| $put:expr) => {
                        M::apply(
                            Method::$method,
                            #[inline(always)]
                            |row, column| match $half.at(row, column, channel) {
                                Some(start) => Lanes::load(start),
                                None => zero,
                            },
                            #[inline(always)]
                            |$row, $column, $lanes: Lanes<V>| $put,
                        )
                    };
                }
                if self.method == Method::Square {
                    map!(Square, low, |row, column, lanes| lanes.store(self.at(row, column, channel)));
                    continue;
                }
                let mut lows = [[zero; INPUTS]; 4];
                map!(Paired, low, |row, column, lanes| lows[row][column] = lanes);
                map!(Paired, high, |row, column, lanes| {
                    lows[row][column].pair(lanes).store(self.at(row, column, channel))
                });
            }
        }
    }

    /// Maps the points to a rectangle, or adds them to it.
    ///
    /// # Safety
    /// The rectangle must be an output's, and the caller must own it.
    pub(super) unsafe fn put<M: Map, T: Held>(self, to: Rectangle<T>, accumulate: bool) {
        assert!(to.len == self.len);
        // SAFETY: the caller's contract. Both sides have been checked, and the register is the level's.
        unsafe { in_registers!(self.level, |V| { self.put_in::<V, M, T>(to, accumulate) }) }
    }

    #[inline(always)]
    unsafe fn put_in<V: Register, M: Map, T: Held>(self, to: Rectangle<T>, accumulate: bool) {
        for channel in (0..self.len).step_by(Lanes::<V>::LEN) {
            // SAFETY: see `put`.
            M::apply::<V>(
                self.method,
                #[inline(always)]
                |row, column| unsafe { Lanes::load(self.at(row, column, channel)) },
                #[inline(always)]
                |row, column, lanes| unsafe {
                    if let Some(start) = to.at(row, column, channel) {
                        if accumulate { lanes + Lanes::load(start) } else { lanes }.store(start);
                    }
                },
            );
        }
    }
}
