//! A stored matrix, in any float type and either orientation, as a product's operand.

use std::ops::Range;

use candle_core::DType;

use super::ahead::Region;
use super::level::{Level, vectorised};
use super::machine::Machine;
use super::micro::{self, LeftBlock, SKEW};
use super::tile::{Buffers, DEPTH, Left, Right};
use super::view::ArrayView;
use super::{pairs, simd};
use crate::backend::array::{Array, Matrix};

/// It is widened to f32 as it is packed, or else paired.
pub(crate) struct Dense<'call> {
    view: ArrayView<'call>,
    first: usize,
    stride: usize,
    /// After any transposition.
    columns: usize,
    transposed: bool,
    level: Level,
    /// If only some of the stored rows count, which those are.
    rows: Option<&'call [u32]>,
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
            rows: None,
        }
    }

    /// All of an array, as rows of `width`.
    pub(crate) fn rows_of(cpu: Machine<'call>, array: &'call Array, width: usize, transposed: bool) -> Self {
        let columns = if transposed { array.len() / width } else { width };
        Self { stride: width, columns, transposed, ..Self::new(cpu, array.matrix()) }
    }

    /// The same, as if it stored only these `rows`.
    pub(crate) fn only(self, rows: Option<&'call [u32]>) -> Self {
        Self { rows, ..self }
    }

    /// One of the matrices of `stored_rows` that lie one below the other in this one.
    pub(crate) fn nth(&self, index: usize, stored_rows: usize) -> Self {
        let columns = if self.transposed { stored_rows } else { self.columns };
        Self { first: self.at(index * stored_rows, 0), columns, ..*self }
    }

    /// Where one of the stored rows that count lies among them all. A row past the last is only ever prefetched.
    #[inline(always)]
    pub(crate) fn place(&self, row: usize) -> usize {
        self.rows.map_or(row, |rows| rows.get(row).map_or(0, |&row| row as usize))
    }

    #[inline(always)]
    fn at(&self, stored_row: usize, stored_column: usize) -> usize {
        self.first + self.place(stored_row) * self.stride + stored_column
    }

    /// Part of a stored row of bf16.
    #[inline(always)]
    fn halves(&self, row: usize, columns: &Range<usize>) -> &[u16] {
        self.view.slice(self.at(row, columns.start), columns.len())
    }

    /// Whether this much of the depth is pairs of bf16 as it is stored.
    fn has_pairs(&self, depth: &Range<usize>) -> bool {
        self.view.dtype() == DType::BF16 && depth.len().is_multiple_of(2)
    }

    /// Pairs each of an even number of stored `rows` of bf16 with the next.
    fn join_rows(&self, rows: Range<usize>, columns: Range<usize>, (to, stride): Strided) {
        vectorised!(self.level, {
            for (row, to) in rows.step_by(2).zip(to.chunks_mut(stride)) {
                self.prefetch(row + 2 * AHEAD, columns.start, columns.len());
                self.prefetch(row + 2 * AHEAD + 1, columns.start, columns.len());
                pairs::join(self.halves(row, &columns), self.halves(row + 1, &columns), to);
            }
        });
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

    fn paired_block<'a>(
        &'a self,
        level: Level,
        rows: Range<usize>,
        depth: Range<usize>,
        (wide, buffer): Buffers<'_, 'a>,
    ) -> LeftBlock<'a> {
        if !self.has_pairs(&depth) {
            let sizes = [rows.len(), depth.len()];
            return pairs::left(level, self.block(rows, depth, wide), sizes, buffer);
        }
        if self.transposed {
            let depth_stride = rows.len() + SKEW;
            self.join_rows(depth, rows, (buffer, depth_stride));
            return LeftBlock { values: buffer, row_stride: 1, depth_stride };
        }
        let row_stride = depth.len() / 2 + SKEW;
        for (row, to) in rows.zip(buffer.chunks_mut(row_stride)) {
            self.prefetch(row + AHEAD, depth.start, depth.len());
            pairs::halves_mut(to)[..depth.len()].copy_from_slice(self.halves(row, &depth));
        }
        LeftBlock { values: buffer, row_stride, depth_stride: 1 }
    }

    fn block_source(&self, rows: Range<usize>, depth: Range<usize>) -> Region {
        if self.transposed { self.region(depth, rows) } else { self.region(rows, depth) }
    }
}

/// A matrix in memory, whose rows can be had as f32.
pub(crate) trait StoredRows {
    /// Fills `buffer` from a row, from `column` on.
    fn read_into(&self, row: usize, column: usize, buffer: &mut [f32]);

    /// The same, but in place if that is possible.
    fn read<'a>(&'a self, row: usize, column: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        self.read_into(row, column, buffer);
        buffer
    }

    /// Asks for `len` elements that will be read soon. They need not exist.
    fn prefetch(&self, row: usize, column: usize, len: usize);

    /// Where these elements lie.
    fn region(&self, rows: Range<usize>, columns: Range<usize>) -> Region;

    /// Copies these elements to `to`, whose rows are `stride` apart.
    fn copy_rows(&self, rows: Range<usize>, columns: Range<usize>, to: &mut [f32], stride: usize) {
        copy_each_row(self, rows, columns, (to, stride));
    }

    /// Copies the transpose of eight `rows` to `to`. If there are fewer, zeros stand for the rest.
    fn transpose_rows(&self, level: Level, rows: Range<usize>, columns: Range<usize>, to: Strided) {
        widen_and_transpose(self, level, rows, columns, to);
    }

    /// As [`Self::copy_rows`], with each row paired with the next. `wide` has room for them in f32.
    fn pair_rows(
        &self,
        level: Level,
        rows: Range<usize>,
        columns: Range<usize>,
        wide: &mut [f32],
        to: Strided,
    ) {
        widen_and_pair(self, level, rows, columns, wide, to);
    }

    /// As [`Self::transpose_rows`], with each column paired with the next.
    fn transpose_pairs(&self, level: Level, rows: Range<usize>, columns: Range<usize>, to: Strided) {
        narrow_and_transpose(self, level, rows, columns, to);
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

    fn paired_panel<'a>(
        &'a self,
        level: Level,
        [column, live]: [usize; 2],
        depth: Range<usize>,
        (wide, buffer): Buffers<'_, 'a>,
    ) -> &'a [f32] {
        let panel = self.wanted(column, depth);
        let width = micro::panel_width(level);
        let present = panel.present();
        let buffer = &mut buffer[..panel.depth.len().div_ceil(2) * width];
        if !panel.transposed {
            self.pair_rows(level, panel.depth, present.clone(), wide, (buffer, width));
            if present.len() < live {
                buffer.chunks_exact_mut(width).for_each(|line| line[present.len()..live].fill(0.0));
            }
            return buffer;
        }
        for first in (0..live).step_by(8) {
            let rows = present.start + first..present.end.min(present.start + first + 8);
            self.transpose_pairs(level, rows, panel.depth.clone(), (&mut buffer[first..], width));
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

fn copy_each_row(
    matrix: &(impl StoredRows + ?Sized),
    rows: Range<usize>,
    columns: Range<usize>,
    (to, stride): Strided,
) {
    for (row, line) in rows.zip(to.chunks_mut(stride)) {
        matrix.prefetch(row + AHEAD, columns.start, columns.len());
        matrix.read_into(row, columns.start, &mut line[..columns.len()]);
    }
}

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

fn widen_and_pair(
    matrix: &(impl StoredRows + ?Sized),
    level: Level,
    rows: Range<usize>,
    columns: Range<usize>,
    wide: &mut [f32],
    to: Strided,
) {
    let sizes = [rows.len(), columns.len()];
    matrix.copy_rows(rows, columns, wide, to.1);
    pairs::pair_lines(level, (wide, to.1), sizes, to);
}

fn narrow_and_transpose(
    matrix: &(impl StoredRows + ?Sized),
    level: Level,
    rows: Range<usize>,
    columns: Range<usize>,
    (to, stride): Strided,
) {
    let wide = &mut [0.0; DEPTH][..columns.len()];
    let mut paired = [[0.0; DEPTH / 2]; 8];
    vectorised!(level, {
        for (row, paired) in rows.zip(&mut paired) {
            matrix.prefetch(row + AHEAD, columns.start, columns.len());
            pairs::narrow(level, matrix.read(row, columns.start, wide), paired);
        }
    });
    simd::transpose(level, paired.each_ref().map(|row| &row[..columns.len().div_ceil(2)]), to, stride);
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

    fn read<'a>(&'a self, row: usize, column: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        self.view.read(self.at(row, column), buffer)
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, column: usize, len: usize) {
        self.view.prefetch(self.at(row, column), len);
    }

    fn region(&self, rows: Range<usize>, columns: Range<usize>) -> Region {
        let runs = if self.rows.is_some() { 0 } else { rows.len() };
        self.view.region((self.at(rows.start, columns.start), self.stride), [runs, columns.len()])
    }

    fn copy_rows(&self, rows: Range<usize>, columns: Range<usize>, to: &mut [f32], stride: usize) {
        if self.rows.is_some() {
            return copy_each_row(self, rows, columns, (to, stride));
        }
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

    fn pair_rows(
        &self,
        level: Level,
        rows: Range<usize>,
        columns: Range<usize>,
        wide: &mut [f32],
        to: Strided,
    ) {
        if self.has_pairs(&rows) {
            self.join_rows(rows, columns, to);
        } else if self.view.dtype() == DType::F32 && self.rows.is_none() {
            let from = &self.view.all()[self.at(rows.start, columns.start)..];
            pairs::pair_lines(level, (from, self.stride), [rows.len(), columns.len()], to);
        } else {
            widen_and_pair(self, level, rows, columns, wide, to);
        }
    }

    fn transpose_pairs(
        &self,
        level: Level,
        rows: Range<usize>,
        columns: Range<usize>,
        (to, stride): Strided,
    ) {
        if rows.len() < 8 || !self.has_pairs(&columns) {
            return narrow_and_transpose(self, level, rows, columns, (to, stride));
        }
        rows.clone().for_each(|row| self.prefetch(row + AHEAD, columns.start, columns.len()));
        simd::transpose_pairs(
            level,
            std::array::from_fn(|row| self.halves(rows.start + row, &columns)),
            to,
            stride,
        );
    }

    fn wanted(&self, column: usize, depth: Range<usize>) -> Panel {
        Panel { level: self.level, columns: self.columns, transposed: self.transposed, column, depth }
    }
}
