//! A stored matrix, in any float type and either orientation, as a product's operand.

use std::ops::Range;

use candle_core::DType;

use super::ahead::Region;
use super::level::Level;
use super::machine::Machine;
use super::micro::{self, LeftBlock, SKEW};
use super::simd;
use super::tile::{DEPTH, Left, Right};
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
        self.copy_rows(outer, inner, buffer, stride);
        let (row_stride, depth_stride) = if self.transposed { (1, stride) } else { (stride, 1) };
        LeftBlock { values: buffer, row_stride, depth_stride }
    }

    fn block_source(&self, rows: Range<usize>, depth: Range<usize>) -> Region {
        if self.transposed { self.region(depth, rows) } else { self.region(rows, depth) }
    }
}

/// A matrix in memory, whose rows can be had as f32.
pub(crate) trait StoredRows {
    /// Fills `buffer` from a row, from `column` on.
    fn read_into(&self, row: usize, column: usize, buffer: &mut [f32]);

    /// Asks for `len` elements that will be read soon. They need not exist.
    fn prefetch(&self, row: usize, column: usize, len: usize);

    /// Where these elements lie.
    fn region(&self, rows: Range<usize>, columns: Range<usize>) -> Region;

    /// Copies these elements to `to`, whose rows are `stride` apart.
    fn copy_rows(&self, rows: Range<usize>, columns: Range<usize>, to: &mut [f32], stride: usize) {
        for (row, line) in rows.zip(to.chunks_mut(stride)) {
            self.prefetch(row + AHEAD, columns.start, columns.len());
            self.read_into(row, columns.start, &mut line[..columns.len()]);
        }
    }

    /// Copies the transpose of eight `rows` to `to`. If there are fewer, zeros stand for the rest.
    fn transpose_rows(&self, level: Level, rows: Range<usize>, columns: Range<usize>, to: Strided) {
        widen_and_transpose(self, level, rows, columns, to);
    }

    /// The part of this matrix or its transpose that a product wants from `column`.
    fn wanted(&self, column: usize, depth: Range<usize>) -> Panel;
}

impl<Stored: StoredRows + Sync> Right for Stored {
    fn panel<'a>(&'a self, column: usize, depth: Range<usize>, buffer: &'a mut [f32]) -> &'a [f32] {
        let panel = self.wanted(column, depth);
        let width = micro::panel_width(panel.level);
        let present = panel.present();
        let live = micro::live_columns(panel.level, present.len());
        if !panel.transposed {
            self.copy_rows(panel.depth, present.clone(), buffer, width);
            if present.len() < live {
                buffer.chunks_exact_mut(width).for_each(|line| line[present.len()..live].fill(0.0));
            }
            return buffer;
        }
        for first in (0..live).step_by(8) {
            let rows = present.start + first..present.end.min(present.start + first + 8);
            self.transpose_rows(panel.level, rows, panel.depth.clone(), (&mut buffer[first..], width));
        }
        buffer
    }

    fn panel_source(&self, column: usize, depth: Range<usize>) -> Region {
        let panel = self.wanted(column, depth);
        let present = panel.present();
        if panel.transposed { self.region(present, panel.depth) } else { self.region(panel.depth, present) }
    }
}

/// Rows, and how far apart they are.
type Strided<'a> = (&'a mut [f32], usize);

fn widen_and_transpose(
    matrix: &(impl StoredRows + ?Sized),
    level: Level,
    rows: Range<usize>,
    columns: Range<usize>,
    (to, stride): Strided,
) {
    let mut widened = [[0.0; DEPTH]; 8];
    matrix.copy_rows(rows, columns.clone(), widened.as_flattened_mut(), DEPTH);
    simd::transpose(level, widened.each_ref().map(|row| &row[..columns.len()]), to, stride);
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

impl Panel {
    /// Those of its columns that the operand has.
    fn present(&self) -> Range<usize> {
        self.column..self.columns.min(self.column + micro::panel_width(self.level))
    }
}

impl StoredRows for Dense<'_> {
    #[inline(always)]
    fn read_into(&self, row: usize, column: usize, buffer: &mut [f32]) {
        self.view.read_into(self.at(row, column), buffer);
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, column: usize, len: usize) {
        self.view.prefetch(self.at(row, column), len);
    }

    fn region(&self, rows: Range<usize>, columns: Range<usize>) -> Region {
        self.view.region((self.at(rows.start, columns.start), self.stride), [rows.len(), columns.len()])
    }

    fn copy_rows(&self, rows: Range<usize>, columns: Range<usize>, to: &mut [f32], stride: usize) {
        let from = (self.at(rows.start, columns.start), self.stride);
        self.view.read_runs(from, [rows.len(), columns.len()], (to, stride));
    }

    fn transpose_rows(&self, level: Level, rows: Range<usize>, columns: Range<usize>, (to, stride): Strided) {
        let starts: [usize; 8] = std::array::from_fn(|row| self.at(rows.start + row, columns.start));
        let len = columns.len();
        rows.clone().for_each(|row| self.prefetch(row + AHEAD, columns.start, len));
        match (rows.len(), self.view.dtype()) {
            (8, DType::F32) => simd::transpose(level, starts.map(|at| self.view.slice(at, len)), to, stride),
            (8, DType::BF16) => {
                simd::transpose_bf16(level, starts.map(|at| self.view.slice(at, len)), to, stride)
            }
            _ => widen_and_transpose(self, level, rows, columns, (to, stride)),
        }
    }

    fn wanted(&self, column: usize, depth: Range<usize>) -> Panel {
        Panel { level: self.level, columns: self.columns, transposed: self.transposed, column, depth }
    }
}
