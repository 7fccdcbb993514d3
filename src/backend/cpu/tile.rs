//! A product, one cache-sized tile of its result at a time.
//!
//! Matrix products and convolutions differ only in how they fetch their operands and where a
//! finished row goes. A tile is summed over the whole depth before it is written.

use std::ops::Range;

use candle_core::DType;

use super::ahead::Region;
use super::level::Level;
use super::machine::{Machine, cut};
use super::micro::{self, LeftBlock, Pass, SKEW};
use super::pairs;
use super::sums::add_wide;
use super::view::as_doubles;

/// Depth of one pass, so that a panel stays in the nearest caches while the rows go by.
pub(crate) const DEPTH: usize = 256;
/// A deeper product, such as a weight's gradient over millions of rows, is summed in f64.
const SHORT_DEPTH: usize = 1 << 20;
/// Depth of one pass of such a product, within which f32 loses under 1e-6.
pub(crate) const LONG_PASS: usize = 48;
/// Below this many multiplications a product stays on one thread.
const SERIAL: usize = 1 << 21;

/// Room for an operand in f32, and in pairs.
pub(crate) type Buffers<'wide, 'a> = (&'wide mut [f32], &'a mut [f32]);

pub(crate) trait Left: Sync {
    /// The given part, as f32, in `buffer` if it has to be built.
    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, buffer: &'a mut [f32]) -> LeftBlock<'a>;

    /// The same in [`pairs`], in `buffer`.
    fn paired_block<'a>(
        &'a self,
        level: Level,
        rows: Range<usize>,
        depth: Range<usize>,
        (wide, buffer): Buffers<'_, 'a>,
    ) -> LeftBlock<'a> {
        let sizes = [rows.len(), depth.len()];
        pairs::left(level, self.block(rows, depth, wide), sizes, buffer)
    }

    /// Where that part is read from.
    fn block_source(&self, rows: Range<usize>, depth: Range<usize>) -> Region;
}

pub(crate) trait Right: Sync {
    /// `[depth, panel_width]` from `column`, in `buffer` if it has to be built. Past the last column are zeros,
    /// as far as [`micro::live_columns`].
    fn panel<'a>(&'a self, column: usize, depth: Range<usize>, buffer: &'a mut [f32]) -> &'a [f32];

    /// The same in [`pairs`], in `buffer`. `live` of its columns are needed.
    fn paired_panel<'a>(
        &'a self,
        level: Level,
        [column, live]: [usize; 2],
        depth: Range<usize>,
        (wide, buffer): Buffers<'_, 'a>,
    ) -> &'a [f32] {
        pairs::right(level, self.panel(column, depth, wide), live, buffer)
    }

    /// Where that panel is read from.
    fn panel_source(&self, column: usize, depth: Range<usize>) -> Region;
}

/// Takes a finished row of a tile: its row, its first column, and its values. No element comes twice.
pub(crate) type Sink<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

/// How a result is cut into tiles.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    rows: usize,
    columns: usize,
    tile_rows: usize,
    tile_columns: usize,
    is_paired: bool,
    /// One worker's buffers, which fit any tile: left block, panel, sums, f64 totals for a long product,
    /// and the first two in pairs for a paired one.
    buffers: [usize; 6],
}

impl Tiling {
    /// Even tiles no larger than `most`, in a number that the threads share out evenly.
    /// `dtype` is the activations'.
    pub(crate) fn new(cpu: Machine, dtype: DType, sizes: [usize; 3], most: [usize; 2]) -> Self {
        Self::shared_by(cpu, cpu.threads, dtype, sizes, most)
    }

    /// As [`Self::new`], but cut for only `threads` of the machine's threads.
    pub(crate) fn shared_by(
        cpu: Machine,
        threads: usize,
        dtype: DType,
        [rows, columns, depth]: [usize; 3],
        most: [usize; 2],
    ) -> Self {
        let most = most.map(|side| side / cpu.crowding());
        let width = micro::panel_width(cpu.level);
        let is_paired = pairs::is_paired(cpu.level, dtype);
        let group = micro::row_group(cpu.level, is_paired);
        let row_groups = rows.div_ceil(group).max(1);
        let panels = columns.div_ceil(width).max(1);
        let most = [row_groups.min(most[0] / group), panels.min(most[1] / width)];
        let mut down = row_groups.div_ceil(most[0]);
        let mut across = panels.div_ceil(most[1]);
        let parallel = rows.saturating_mul(columns).saturating_mul(depth) >= SERIAL;
        while parallel && down * across < 8 * threads && !(down * across).is_multiple_of(threads) {
            // Cut the longer side: each cut packs the other operand once more.
            let wide = columns / across > rows / down;
            match (across < panels, down < row_groups) {
                (true, false) => across += 1,
                (true, true) if wide => across += 1,
                (_, true) => down += 1,
                (false, false) => break,
            }
        }
        let most_rows = most[0] * group;
        let most_columns = most[1] * width;
        let sums = most_rows * (most_columns + SKEW);
        let totals = if depth > SHORT_DEPTH { 2 * sums + 1 } else { 0 };
        let depth = depth.min(DEPTH);
        let operands = |depth: usize| [(most_rows + SKEW) * (depth + SKEW), depth * width];
        let [block, panel] = operands(depth);
        let [paired_block, paired_panel] = if is_paired { operands(depth.div_ceil(2)) } else { [0; 2] };
        let buffers = [block, panel, sums, totals, paired_block, paired_panel];
        Self {
            rows,
            columns,
            tile_rows: row_groups.div_ceil(down) * group,
            tile_columns: panels.div_ceil(across) * width,
            is_paired,
            buffers: buffers.map(|len| len.next_multiple_of(16)),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.rows.div_ceil(self.tile_rows) * self.columns.div_ceil(self.tile_columns)
    }

    /// In f32 elements, for all workers.
    pub(crate) fn workspace(&self, cpu: Machine) -> usize {
        cpu.threads * self.thread_workspace()
    }

    /// In f32 elements, for one worker.
    pub(crate) fn thread_workspace(&self) -> usize {
        self.buffers.iter().sum()
    }

    /// The sum of some products, on all cores.
    pub(crate) fn run(&self, cpu: Machine, terms: &[Term], scratch: &mut [f32], sink: Sink) {
        cpu.tasks_with(scratch, self.thread_workspace(), self.count(), &|buffers, tile| {
            self.tile(cpu, terms, tile, buffers, sink)
        });
    }

    /// One tile of that sum.
    pub(crate) fn tile(
        &self,
        cpu: Machine,
        terms: &[Term],
        index: usize,
        mut buffers: &mut [f32],
        sink: Sink,
    ) {
        let [block_buffer, panel_buffer, sums, totals, paired_block, paired_panel] =
            cut(&mut buffers, self.buffers);
        let is_long = !totals.is_empty();
        let totals = as_doubles(totals);
        totals.fill(0.0);
        let across = self.columns.div_ceil(self.tile_columns);
        let row = index / across * self.tile_rows;
        let column = index % across * self.tile_columns;
        let rows = self.tile_rows.min(self.rows - row);
        let columns = self.tile_columns.min(self.columns - column);
        let width = micro::panel_width(cpu.level);
        let stride = self.tile_columns + SKEW;

        if terms.iter().all(|(.., depth)| depth.is_empty()) {
            sums[..rows * stride].fill(0.0);
        }
        let whole = if self.is_paired && !is_long { 32 } else { 16 };
        let passes = terms.iter().flat_map(|(left, right, depth)| {
            let count = depth.len().div_ceil(if is_long { LONG_PASS } else { DEPTH }).max(1);
            let step = depth.len().div_ceil(count).next_multiple_of(whole).max(whole);
            let from = move |start: usize| start.min(depth.end)..depth.end.min(start + step);
            depth.clone().step_by(step).map(move |start| (left, right, from(start), from(start + step)))
        });
        for (pass, (left, right, part, next)) in passes.enumerate() {
            let next_block = left.block_source(row..row + rows, next.clone());
            let block = if self.is_paired {
                let block =
                    left.paired_block(cpu.level, row..row + rows, part.clone(), (block_buffer, paired_block));
                pairs::for_many_panels(cpu.level, block, [rows, part.len().div_ceil(2)], block_buffer)
            } else {
                left.block(row..row + rows, part.clone(), block_buffer)
            };
            for offset in (0..columns).step_by(width) {
                let live = micro::live_columns(cpu.level, columns - offset);
                let buffer = &mut panel_buffer[..part.len() * width];
                let panel = if self.is_paired {
                    right.paired_panel(
                        cpu.level,
                        [column + offset, live],
                        part.clone(),
                        (buffer, paired_panel),
                    )
                } else {
                    right.panel(column + offset, part.clone(), buffer)
                };
                let next_panel = if offset + width < columns {
                    right.panel_source(column + offset + width, part.clone())
                } else {
                    right.panel_source(column, next.clone())
                };
                let ahead = &[next_panel, next_block.share(offset / width, columns.div_ceil(width))];
                micro::multiply_rows(
                    cpu.level,
                    block,
                    [rows, live, panel.len() / width],
                    (panel, width),
                    (&mut sums[offset..], stride),
                    Pass { is_paired: self.is_paired, ahead, ..Pass::new(pass > 0 && !is_long) },
                );
            }
            if is_long {
                for start in (0..rows).map(|row| row * stride) {
                    add_wide(&mut totals[start..], &sums[start..start + columns]);
                }
            }
        }
        sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = *total as f32);
        for (offset, values) in sums.chunks_mut(stride).take(rows).enumerate() {
            sink(row + offset, column, &mut values[..columns]);
        }
    }
}

/// A product's left and right operand, and the part of their depth that is summed.
pub(crate) type Term<'a> = (&'a dyn Left, &'a dyn Right, Range<usize>);
