//! A recurrent cell's gates, which lie side by side in each row.

use super::view::{ArrayView, CHUNK};

type Buffer = [f32; CHUNK];

/// Columns `column..column + len` of each of the `N` equal parts of a row.
#[derive(Clone, Copy)]
pub(crate) struct GateColumns {
    pub row: usize,
    pub width: usize,
    pub column: usize,
    pub len: usize,
}

impl GateColumns {
    #[inline(always)]
    pub(crate) fn read<const N: usize>(self, view: ArrayView, buffers: &mut [Buffer; N]) {
        for (part, buffer) in buffers.iter_mut().enumerate() {
            view.read_into((self.row * N + part) * self.width + self.column, &mut buffer[..self.len]);
        }
    }

    /// # Safety
    /// The caller must own the row.
    #[inline(always)]
    pub(crate) unsafe fn write<const N: usize>(self, view: ArrayView, buffers: [&Buffer; N]) {
        for (part, buffer) in buffers.iter().enumerate() {
            // SAFETY: the caller's contract.
            unsafe { view.write((self.row * N + part) * self.width + self.column, &buffer[..self.len]) };
        }
    }
}
