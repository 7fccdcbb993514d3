//! Arrays as threads see them.
//!
//! Tasks write parts of one array that no slice could describe, such as a tile's columns, and often
//! over their own input. So a view is shared like an `UnsafeCell`: reading is safe, bounds and types are
//! always checked, and whoever writes promises that those elements are theirs alone.

use std::marker::PhantomData;

use candle_core::DType;
use half::f16;

use super::ahead::Region;
use super::level::{Level, vectorised};
use super::math;
use super::simd::{self, Element};
use crate::backend::array::Array;

/// Elements in a kernel's stack buffer.
pub(crate) const CHUNK: usize = 512;

/// How far ahead strided reads prefetch.
const BYTES_AHEAD: usize = 4096;

/// An array's elements, read and written as f32 whatever their float type.
///
/// To *own* elements, as each method that writes requires, is to know that meanwhile no other thread
/// reads or writes them and no other slice of them is in use, through this view or any other.
#[derive(Clone, Copy)]
pub(crate) struct ArrayView<'a> {
    address: usize,
    len: usize,
    /// `len` for an output, and zero for an input.
    writable: usize,
    dtype: DType,
    level: Level,
    memory: PhantomData<&'a ()>,
}

impl<'a> ArrayView<'a> {
    /// # Safety
    /// If a call holds `array`, it must be a call on the CPU, and go on holding it for `'a`.
    pub(super) unsafe fn of(array: &'a Array, level: Level) -> Self {
        let len = array.len();
        let writable = if array.is_held_for_writing() { len } else { 0 };
        Self { address: array.address(), len, writable, dtype: array.dtype(), level, memory: PhantomData }
    }

    pub(super) fn over(values: &'a mut [f32], level: Level) -> Self {
        let len = values.len();
        let address = values.as_mut_ptr() as usize;
        Self { address, len, writable: len, dtype: DType::F32, level, memory: PhantomData }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn dtype(self) -> DType {
        self.dtype
    }

    pub(crate) fn level(self) -> Level {
        self.level
    }

    pub(crate) fn is_output(self) -> bool {
        self.writable > 0
    }

    /// The start of `len` elements, for a loop that cannot afford to check each access.
    #[inline(always)]
    pub(crate) fn checked<T: Element>(self, start: usize, len: usize) -> *mut T {
        self.pointer(start, len, self.len)
    }

    /// The start of `len` elements, which must lie within the first `limit`.
    #[inline(always)]
    fn pointer<T: Element>(self, start: usize, len: usize, limit: usize) -> *mut T {
        assert!(len <= limit && start <= limit - len && size_of::<T>() == self.dtype.size_in_bytes());
        (self.address as *mut T).wrapping_add(start)
    }

    /// `len` elements from `start`, in their own type, which is `T` or has `T`'s bits.
    #[inline(always)]
    pub(crate) fn slice<T: Element>(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: `pointer` checks the bounds and the size, and the memory is initialised and lasts for `'a`.
        // Nothing writes it meanwhile but the unsafe methods below, whose callers rule that out.
        unsafe { std::slice::from_raw_parts(self.pointer(start, len, self.len), len) }
    }

    /// # Safety
    /// The caller must own the elements for as long as it uses the slice.
    #[inline(always)]
    pub(crate) unsafe fn slice_mut<T: Element>(self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: as for `slice`; the view is of an output, and the caller has the only access.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, len, self.writable), len) }
    }

    pub(crate) fn all<T: Element>(self) -> &'a [T] {
        self.slice(0, self.len)
    }

    /// # Safety
    /// The caller must own all the elements for as long as it uses the slice.
    pub(crate) unsafe fn all_mut<T: Element>(self) -> &'a mut [T] {
        // SAFETY: the caller's contract.
        unsafe { self.slice_mut(0, self.len) }
    }

    /// The same memory as bytes.
    pub(crate) fn bytes(self) -> Self {
        let size = self.dtype.size_in_bytes();
        Self { len: self.len * size, writable: self.writable * size, dtype: DType::U8, ..self }
    }

    /// An input of bf16 as its [`pairs`](super::pairs), if those are aligned.
    pub(crate) fn pairs(self) -> Option<Self> {
        let fits = self.dtype == DType::BF16 && self.address.is_multiple_of(align_of::<f32>());
        fits.then_some(Self { len: self.len / 2, writable: 0, dtype: DType::F32, ..self })
    }

    /// As many elements from `start` as `buffer` holds: in place if they are f32, else widened into it.
    #[inline(always)]
    pub(crate) fn read(self, start: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        if self.dtype == DType::F32 {
            return self.slice(start, buffer.len());
        }
        self.read_into(start, buffer);
        buffer
    }

    /// Like [`Self::read`], but always into `buffer`.
    #[inline(always)]
    pub(crate) fn read_into(self, start: usize, buffer: &mut [f32]) {
        let len = buffer.len();
        match self.dtype {
            DType::F32 => buffer.copy_from_slice(self.slice(start, len)),
            DType::BF16 => simd::widen_bf16(self.level, self.slice(start, len), buffer),
            DType::F16 => simd::widen_f16(self.level, self.slice::<f16>(start, len), buffer),
            _ => {
                for (to, &from) in buffer.iter_mut().zip(self.slice::<f64>(start, len)) {
                    *to = from as f32;
                }
            }
        }
    }

    /// A few elements from `start`, which can stay in registers.
    #[inline(always)]
    pub(crate) fn lanes<const N: usize>(self, start: usize) -> [f32; N] {
        match self.dtype {
            DType::F32 => {
                let values = self.slice(start, N);
                std::array::from_fn(|lane| values[lane])
            }
            DType::BF16 => {
                let bits = self.slice(start, N);
                std::array::from_fn(|lane| simd::from_bf16(bits[lane]))
            }
            _ => {
                let mut lanes = [0.0; N];
                self.read_into(start, &mut lanes);
                lanes
            }
        }
    }

    /// As [`Self::read_into`], for `runs` of `len` elements that are evenly spaced on both sides.
    /// They are short, so a call for each would cost as much as its copy.
    pub(crate) fn read_runs(
        self,
        (start, from_stride): (usize, usize),
        [runs, len]: [usize; 2],
        (to, to_stride): (&mut [f32], usize),
    ) {
        // The hardware follows no stride that is longer than a run.
        let ahead = (BYTES_AHEAD / (len * self.dtype.size_in_bytes()).max(1)).clamp(4, 32) * from_stride;
        let is_prefetched = from_stride > len;
        vectorised!(self.level, {
            // A whole panel of AVX2's or NEON's. A length that is not a constant would cost more than the copy.
            if len == 16 {
                for run in 0..runs {
                    let lanes = self.lanes::<16>(start + run * from_stride);
                    to[run * to_stride..][..16].copy_from_slice(&lanes);
                }
                return;
            }
            for run in 0..runs {
                let start = start + run * from_stride;
                let line = &mut to[run * to_stride..][..len];
                if is_prefetched {
                    self.prefetch(start + ahead, len);
                }
                match self.dtype {
                    DType::F32 => convert(self.slice(start, len), line, |value| value),
                    DType::BF16 => convert(self.slice(start, len), line, simd::from_bf16),
                    _ => self.read_into(start, line),
                }
            }
        });
    }

    /// Overwrites the elements from `start`.
    ///
    /// # Safety
    /// The caller must own them.
    #[inline(always)]
    pub(crate) unsafe fn write(self, start: usize, values: &[f32]) {
        let len = values.len();
        // SAFETY: the caller's contract.
        unsafe {
            match self.dtype {
                DType::F32 => self.slice_mut(start, len).copy_from_slice(values),
                DType::BF16 => simd::narrow_bf16(self.level, values, self.slice_mut(start, len)),
                DType::F16 => simd::narrow_f16(self.level, values, self.slice_mut::<f16>(start, len)),
                _ => {
                    for (to, &from) in self.slice_mut::<f64>(start, len).iter_mut().zip(values) {
                        *to = from.into();
                    }
                }
            }
        }
    }

    /// Adds `values` to the elements from `start`.
    ///
    /// # Safety
    /// The caller must own them.
    #[inline(always)]
    pub(crate) unsafe fn add(self, start: usize, values: &[f32]) {
        if self.dtype == DType::F32 {
            // SAFETY: the caller's contract.
            return math::add(unsafe { self.slice_mut(start, values.len()) }, values);
        }
        if self.dtype == DType::F64 {
            // SAFETY: the caller's contract.
            let sums = unsafe { self.slice_mut::<f64>(start, values.len()) };
            return sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        if self.dtype == DType::BF16 {
            // SAFETY: the caller's contract.
            return simd::add_to_bf16(self.level, values, unsafe { self.slice_mut(start, values.len()) });
        }
        let mut sums = [0.0; CHUNK];
        for (index, values) in values.chunks(CHUNK).enumerate() {
            let sums = &mut sums[..values.len()];
            self.read_into(start + index * CHUNK, sums);
            math::add(sums, values);
            // SAFETY: the caller's contract.
            unsafe { self.write(start + index * CHUNK, sums) };
        }
    }

    /// [`Self::add`] or [`Self::write`].
    ///
    /// # Safety
    /// The caller must own the elements.
    #[inline(always)]
    pub(crate) unsafe fn put(self, start: usize, values: &[f32], accumulate: bool) {
        // SAFETY: the caller's contract.
        unsafe { if accumulate { self.add(start, values) } else { self.write(start, values) } }
    }

    /// `runs` of `len` elements, a stride apart. They need not exist.
    pub(crate) fn region(self, (start, stride): (usize, usize), [runs, len]: [usize; 2]) -> Region {
        let size = self.dtype.size_in_bytes();
        Region {
            address: self.address.wrapping_add(start * size),
            len: len * size,
            stride: stride * size,
            runs,
            is_output: self.is_output(),
        }
    }

    /// Asks for the cache line of one element, which is a `T`. It need not exist.
    #[inline(always)]
    pub(crate) fn prefetch_one<T>(self, at: usize, is_written: bool) {
        let address = self.address.wrapping_add(at * size_of::<T>());
        if is_written { simd::claim_line(address) } else { simd::prefetch_line(address) }
    }

    /// Asks for elements that will be read soon. They need not exist.
    #[inline(always)]
    pub(crate) fn prefetch(self, start: usize, len: usize) {
        let size = self.dtype.size_in_bytes();
        simd::prefetch(self.address + start * size..self.address + (start + len) * size, self.is_output());
    }
}

/// In whole vectors, of which the last may overlap the one before.
#[inline(always)]
fn convert<T: Copy>(from: &[T], to: &mut [f32], widen: impl Fn(T) -> f32) {
    let (Some(last), Some(to_last)) = (from.last_chunk::<16>(), to.last_chunk_mut::<16>()) else {
        return to.iter_mut().zip(from).for_each(|(to, &from)| *to = widen(from));
    };
    *to_last = std::array::from_fn(|lane| widen(last[lane]));
    let before = (from.len() - 1) / 16;
    for (to, from) in to.as_chunks_mut::<16>().0.iter_mut().zip(&from.as_chunks::<16>().0[..before]) {
        *to = std::array::from_fn(|lane| widen(from[lane]));
        // Or the compiler would make this loop a call, or vectorise it again with gathers.
        std::hint::black_box(());
    }
}

/// Scratch as f64: at least `(len - 1) / 2` of them, since one element may go to alignment.
pub(crate) fn as_doubles(scratch: &mut [f32]) -> &mut [f64] {
    // SAFETY: any bits are an f64, and any are an f32.
    unsafe { scratch.align_to_mut::<f64>().1 }
}

pub(crate) fn as_indices(scratch: &mut [f32]) -> &mut [u32] {
    // SAFETY: any bits are either type, and both have one size and alignment.
    unsafe { scratch.align_to_mut::<u32>().1 }
}

/// The starts and lengths of the pieces of at most [`CHUNK`] elements that make up `range`.
#[inline(always)]
pub(crate) fn chunks(range: std::ops::Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    let end = range.end;
    range.step_by(CHUNK).map(move |start| (start, CHUNK.min(end - start)))
}
