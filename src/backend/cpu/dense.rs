//! A stored matrix, in any float type and either orientation, as a product's operand.

use std::ops::Range;

use super::machine::Machine;
use super::micro::{self, LeftBlock};
use super::simd::{self, Level};
use super::tile::{DEPTH, Left, Right, SKEW};
use super::view::ArrayView;
use crate::backend::array::Matrix;

/// It is widened to f32 as it is packed.
pub(crate) struct Dense<'call> {
    view: ArrayView<'call>,
    first: usize,
    stride: usize,
    /// After any transposition.
    columns: usize,
    transposed: bool,
    level: Level,
}

impl<'call> Dense<'call> {
    pub(crate) fn new(cpu: Machine<'call>, matrix: Matrix<'call>) -> Self {
        Self {
            view: cpu.view(matrix.array),
            first: matrix.first_column,
            stride: matrix.stride(),
            columns: matrix.size().1,
            transposed: matrix.transposed,
            level: cpu.level,
        }
    }

    fn at(&self, stored_row: usize, stored_column: usize) -> usize {
        self.first + stored_row * self.stride + stored_column
    }
}

/// How many stored rows ahead to prefetch: the pieces are too short for the hardware to follow.
const AHEAD: usize = 8;

impl Left for Dense<'_> {
    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, buffer: &'a mut [f32]) -> LeftBlock<'a> {
        let (outer, inner) = if self.transposed { (depth, rows) } else { (rows, depth) };
        let stride = inner.len() + SKEW;
        for (row, line) in outer.zip(buffer.chunks_mut(stride)) {
            self.view.prefetch(self.at(row + AHEAD / 2, inner.start), inner.len());
            self.view.read_into(self.at(row, inner.start), &mut line[..inner.len()]);
        }
        let (row_stride, depth_stride) = if self.transposed { (1, stride) } else { (stride, 1) };
        LeftBlock { values: buffer, row_stride, depth_stride }
    }
}

/// A matrix in memory, whose rows can be had as f32.
pub(crate) trait StoredRows {
    /// Fills `buffer` from a row, from `column` on.
    fn read_into(&self, row: usize, column: usize, buffer: &mut [f32]);

    /// The same elements, in place if they are f32 already.
    #[inline(always)]
    fn read<'a>(&'a self, row: usize, column: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        self.read_into(row, column, buffer);
        buffer
    }

    /// Asks for `len` elements that will be read soon. They need not exist.
    fn prefetch(&self, row: usize, column: usize, len: usize);

    /// [`Right::panel`] of this matrix or its transpose, which has this many `columns`.
    #[inline(always)]
    fn pack(&self, panel: Panel, buffer: &mut [f32]) {
        let Panel { level, columns, transposed, column, depth } = panel;
        let width = micro::panel_width(level);
        let present = width.min(columns - column);
        let live = micro::live_columns(level, present);
        if !transposed {
            for (row, line) in depth.zip(buffer.chunks_exact_mut(width)) {
                self.prefetch(row + 2 * AHEAD, column, present);
                self.read_into(row, column, &mut line[..present]);
                line[present..live].fill(0.0);
            }
            return;
        }
        let mut widened = [[0.0; DEPTH]; 8];
        for first in (0..live).step_by(8) {
            let mut rows = [&[0.0; DEPTH][..depth.len()]; 8];
            for (offset, (row, line)) in (first..present).zip(rows.iter_mut().zip(&mut widened)) {
                self.prefetch(column + offset + AHEAD, depth.start, depth.len());
                *row = self.read(column + offset, depth.start, &mut line[..depth.len()]);
            }
            simd::transpose(level, rows, &mut buffer[first..], width);
        }
    }
}

/// The part of a right operand that is wanted.
pub(crate) struct Panel {
    pub level: Level,
    /// Of the whole operand, after any transposition.
    pub columns: usize,
    pub transposed: bool,
    pub column: usize,
    pub depth: Range<usize>,
}

impl StoredRows for Dense<'_> {
    #[inline(always)]
    fn read_into(&self, row: usize, column: usize, buffer: &mut [f32]) {
        self.view.read_into(self.at(row, column), buffer);
    }

    #[inline(always)]
    fn read<'a>(&'a self, row: usize, column: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        self.view.read(self.at(row, column), buffer)
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, column: usize, len: usize) {
        self.view.prefetch(self.at(row, column), len);
    }
}

impl Right for Dense<'_> {
    fn panel<'a>(&'a self, column: usize, depth: Range<usize>, buffer: &'a mut [f32]) -> &'a [f32] {
        let Self { level, columns, transposed, .. } = *self;
        self.pack(Panel { level, columns, transposed, column, depth }, buffer);
        buffer
    }
}
