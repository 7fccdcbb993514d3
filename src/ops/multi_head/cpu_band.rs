//! One key head of one example on the CPU, in pairs of bf16, as FlashAttention goes.
//!
//! A band of tiles meets the keys a block at a time, so all that the products touch stays in the nearest caches
//! at any length. The backward takes each softmax's total from the forward, and so needs only one pass.

use std::ops::Range;

use super::cpu_bias::{adjust, adjust_gradient};
use super::cpu_running::{Finished, LANES, Lanes, Running, pair_keys};
use super::cpu_tile::{AHEAD, HeadViews, Tile};
use super::{Pattern, Sizes};
use crate::backend::cpu::micro::{LeftBlock, Pass, multiply_rows};
use crate::backend::cpu::pairs::{halves_mut, join, narrow, split};
use crate::backend::cpu::{ArrayView, Level, Region, cut, transpose, vectorised};

/// The most keys in a block.
const BLOCK: usize = 96;
/// The most tiles in a band, and their most width together.
const BAND: usize = 8;
const BAND_WIDTH: usize = 512;

impl Sizes {
    /// The pairs in a buffer's row of bf16.
    fn pairs(self) -> usize {
        self.columns() / 2
    }

    fn band(self) -> usize {
        (BAND_WIDTH / self.columns()).clamp(1, BAND)
    }

    /// The elements of each of a tile's buffers, in the order of [`Held`]'s fields.
    fn held_buffers(self, backward: bool) -> [usize; 5] {
        let paired = LANES * self.pairs();
        let extra = if backward { paired } else { 0 };
        [2 * paired, paired, extra, extra, extra]
    }

    /// The elements of each of a [`Band`]'s buffers: those of [`Block`]'s fields, and then all the tiles'.
    pub(super) fn band_buffers(self, pattern: Pattern, backward: bool) -> [usize; 8] {
        let keys = BLOCK.min(self.length.next_multiple_of(2));
        let rows = keys.max(LANES) * self.pairs();
        let scores = keys * LANES;
        let dscores = if backward { scores } else { 0 };
        let slopes = if pattern.cap.is_some() { dscores } else { 0 };
        let width =
            self.columns().saturating_mul(self.tiles(LANES).min(BAND)).min(BAND_WIDTH).max(self.columns());
        let held = self.held_buffers(backward).iter().sum::<usize>() / self.columns() * width;
        [rows, rows, rows, scores, dscores, slopes, scores / 2, held]
    }
}

/// What the backward reads besides the inputs.
#[derive(Clone, Copy)]
pub(super) struct Given<'a> {
    pub dout: ArrayView<'a>,
    pub out: ArrayView<'a>,
    pub totals: &'a [f32],
}

/// A tile of a band.
struct Held<'a, Softmax> {
    tile: Tile<'a, LANES>,
    /// All the keys that it sees. Those of `tile` are the ones in the present block.
    reach: Range<usize>,
    softmax: Softmax,
    /// `[LANES, columns]`: the output or the queries' gradient, so far.
    results: &'a mut [f32],
    /// `[pairs, LANES]`
    queries: &'a mut [f32],
    dout: &'a mut [f32],
    /// `[LANES / 2, columns]`
    joined_queries: &'a mut [f32],
    joined_dout: &'a mut [f32],
}

impl<Softmax> Held<'_, Softmax> {
    /// Narrows the tile to a `block` of keys, and says whether it sees any. It starts on a whole pair.
    fn meets(&mut self, block: &Range<usize>) -> bool {
        self.tile.keys = block.start.max(self.reach.start & !1)..block.end.min(self.reach.end);
        !self.tile.keys.is_empty()
    }
}

/// A block of one head's keys, and the room that a tile needs to meet it.
struct Block<'a> {
    inputs: HeadViews<'a>,
    head: usize,
    first: usize,
    /// `[keys, pairs]`. Before the first block, a tile's rows pass through them.
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// `[keys / 2, columns]`: the values in a forward, and the keys in a backward.
    joined: &'a mut [f32],
    /// `[keys, LANES]`
    scores: &'a mut [f32],
    dscores: &'a mut [f32],
    slopes: &'a mut [f32],
    /// The scores or their gradient, in pairs of keys or of queries.
    paired: &'a mut [f32],
}

/// Copies one row of `from` to each of `count` rows of `to`. Zeros stand for what has no start.
fn load(
    sizes: Sizes,
    from: ArrayView,
    mut starts: impl Iterator<Item = Option<usize>>,
    count: usize,
    to: &mut [f32],
) {
    for row in halves_mut(to).chunks_exact_mut(sizes.columns()).take(count) {
        let values = starts.next().flatten().map_or(&[][..], |start| from.slice(start, sizes.width));
        let (row, rest) = row.split_at_mut(values.len());
        row.copy_from_slice(values);
        if !rest.is_empty() {
            rest.fill(0);
        }
    }
}

/// Pairs each row of bf16 with the next, as far as `joined` has room.
fn join_rows(level: Level, rows: &mut [f32], columns: usize, joined: &mut [f32]) {
    vectorised!(level, {
        for (rows, joined) in halves_mut(rows).chunks_exact(2 * columns).zip(joined.chunks_exact_mut(columns))
        {
            let (low, high) = rows.split_at(columns);
            join(low, high, joined);
        }
    });
}

fn multiply(
    level: Level,
    left: LeftBlock,
    shape: [usize; 3],
    right: (&[f32], usize),
    out: (&mut [f32], usize),
    (accumulate, ahead): (bool, &[Region]),
) {
    multiply_rows(level, left, shape, right, out, Pass { is_paired: true, ahead, ..Pass::new(accumulate) });
}

impl Block<'_> {
    /// Brings a tile's rows of `from` into `transposed`, and into `joined` unless that is empty.
    fn load_rows(&mut self, tile: &Tile<LANES>, from: ArrayView, transposed: &mut [f32], joined: &mut [f32]) {
        let HeadViews { level, sizes, .. } = self.inputs;
        let mut ahead = tile.starts(sizes.width);
        ahead.by_ref().take(AHEAD).for_each(|start| from.prefetch(start, sizes.width));
        let starts = tile.starts(sizes.width).map(|start| {
            ahead.by_ref().take(1).for_each(|start| from.prefetch(start, sizes.width));
            Some(start)
        });
        let lanes = tile.lanes();
        load(sizes, from, starts, lanes, self.keys);
        let row = |index: usize| &self.keys[index * sizes.pairs()..][..sizes.pairs()];
        for first in (0..lanes).step_by(8) {
            transpose(
                level,
                std::array::from_fn(|index| row(first + index)),
                &mut transposed[first..],
                LANES,
            );
        }
        join_rows(level, &mut self.keys[..lanes * sizes.pairs()], sizes.columns(), joined);
    }

    /// Brings in the keys and values of `block`. Padding becomes zeros, whatever it held.
    fn load_keys(&mut self, block: &Range<usize>, backward: bool) {
        let HeadViews { level, sizes, keys, values, .. } = self.inputs;
        self.first = block.start;
        let ids = self.inputs.ids(self.head);
        let starts = (sizes.key_start(self.head, block.start)..).step_by(sizes.key_heads * sizes.width);
        let starts = block.clone().zip(starts).map(|(key, start)| (ids.of(key) != 0).then_some(start));
        let count = block.len().next_multiple_of(2);
        load(sizes, keys, starts.clone(), count, self.keys);
        load(sizes, values, starts, count, self.values);
        let rows = if backward { &mut *self.keys } else { &mut *self.values };
        join_rows(level, &mut rows[..count * sizes.pairs()], sizes.columns(), self.joined);
    }

    /// Where the keys and the values of the block after `block` lie.
    fn sources_after(&self, block: &Range<usize>) -> [Region; 2] {
        let HeadViews { sizes, keys, values, .. } = self.inputs;
        let from = (sizes.key_start(self.head, block.end), sizes.key_heads * sizes.width);
        [keys, values].map(|array| array.region(from, [BLOCK.min(sizes.length - block.end), sizes.width]))
    }

    /// Sets the scores, and if there is `dout` their weights' gradients. Both get an even number of rows.
    fn compare(&mut self, tile: &Tile<LANES>, queries: &[f32], dout: &[f32], ahead: &[Region]) {
        let HeadViews { level, sizes, .. } = self.inputs;
        let count = tile.keys.len();
        let shape = [count.next_multiple_of(2), tile.lanes(), sizes.width.div_ceil(2)];
        let start = (tile.keys.start - self.first) * sizes.pairs();
        let left = |rows| LeftBlock { values: rows, row_stride: sizes.pairs(), depth_stride: 1 };
        multiply(
            level,
            left(&self.keys[start..]),
            shape,
            (queries, LANES),
            (self.scores, LANES),
            (false, ahead),
        );
        if !dout.is_empty() {
            multiply(
                level,
                left(&self.values[start..]),
                shape,
                (dout, LANES),
                (self.dscores, LANES),
                (false, &[]),
            );
        }
        let (scores, spare) = self.scores.as_chunks_mut().0[..shape[0]].split_at_mut(count);
        spare.fill([f32::NEG_INFINITY; LANES]);
        if tile.is_adjusted() {
            adjust(level, tile, scores, self.slopes.as_chunks_mut().0);
        }
    }

    /// Adds to each query's row of `results` the joined rows by its pairs of keys.
    fn mix(&self, tile: &Tile<LANES>, results: &mut [f32], accumulate: bool) {
        let HeadViews { level, sizes, .. } = self.inputs;
        let columns = sizes.columns();
        let left = LeftBlock { values: self.paired, row_stride: 1, depth_stride: LANES };
        let terms = &self.joined[(tile.keys.start - self.first) / 2 * columns..];
        let shape = [tile.rows, columns, tile.keys.len().div_ceil(2)];
        multiply(level, left, shape, (terms, columns), (results, columns), (accumulate, &[]));
    }

    /// Adds to each key's row of `sums` the tile's `joined` rows by that key's pairs of queries.
    fn spread(&self, tile: &Tile<LANES>, joined: &[f32], sums: &mut [f32], ahead: Region) {
        let HeadViews { level, sizes, .. } = self.inputs;
        let columns = sizes.columns();
        let left = LeftBlock { values: self.paired, row_stride: LANES / 2, depth_stride: 1 };
        let shape = [tile.keys.len(), columns, tile.rows.div_ceil(2)];
        let sums = &mut sums[tile.keys.start * columns..];
        multiply(level, left, shape, (joined, columns), (sums, columns), (true, &[ahead]));
    }

    fn forward(&mut self, held: &mut Held<Running>, ahead: &[Region]) {
        let Held { tile, reach, softmax, results, queries, .. } = held;
        let HeadViews { level, sizes, .. } = self.inputs;
        self.compare(tile, queries, &[], ahead);
        let scores = &mut self.scores.as_chunks_mut().0[..tile.keys.len().next_multiple_of(2)];
        let is_first = tile.keys.start <= reach.start;
        vectorised!(level, {
            let shrinks = softmax.advance(tile, scores, self.paired.as_chunks_mut().0);
            if !is_first {
                scale_rows(sizes, results, &shrinks[..tile.rows]);
            }
        });
        self.mix(tile, results, !is_first);
    }

    /// `ahead` has the next block's keys, its values, and the sums of each.
    fn backward(&mut self, held: &mut Held<Finished>, [dkeys, dvalues]: [&mut [f32]; 2], ahead: [Region; 4]) {
        let Held { tile, reach, softmax, results, queries, dout, joined_queries, joined_dout } = held;
        let level = self.inputs.level;
        let (count, lanes) = (tile.keys.len(), tile.lanes());
        let even = count.next_multiple_of(2);
        self.compare(tile, queries, dout, &ahead[..2]);
        let scores = &mut self.scores.as_chunks_mut().0[..even];
        let dscores = &mut self.dscores.as_chunks_mut().0[..even];
        vectorised!(level, {
            // The output's rounding matters most where there are few keys, and then it is not needed.
            if tile.keys.start <= reach.start && tile.keys.end == reach.end {
                softmax.take_means(tile, scores, dscores);
            }
            softmax.differentiate(tile, scores, dscores);
            narrow(level, scores.as_flattened(), self.paired);
        });
        adjust_gradient(level, tile, &mut dscores[..count], self.slopes.as_chunks().0);
        self.spread(tile, joined_dout, dvalues, ahead[3]);
        let dscores = &self.dscores.as_chunks().0[..even];
        vectorised!(level, { narrow(level, dscores.as_flattened(), self.paired) });
        self.spread(tile, joined_queries, dkeys, ahead[2]);
        vectorised!(level, { pair_keys(dscores, lanes, self.paired.as_chunks_mut().0) });
        self.mix(tile, results, tile.keys.start > reach.start);
    }

    /// # Safety
    /// The caller must own the tile's rows of `to`.
    unsafe fn store(&self, tile: &Tile<LANES>, results: &[f32], to: ArrayView) {
        let sizes = self.inputs.sizes;
        tile.starts(sizes.width).for_each(|start| to.prefetch(start, sizes.width));
        for (start, row) in tile.starts(sizes.width).zip(results.chunks_exact(sizes.columns())) {
            // SAFETY: the caller's contract.
            unsafe { to.write(start, &row[..sizes.width]) };
        }
    }
}

#[inline(always)]
fn scale_rows(sizes: Sizes, results: &mut [f32], factors: &[f32]) {
    for (row, &factor) in results.chunks_exact_mut(sizes.columns()).zip(factors) {
        if factor != 1.0 {
            row.iter_mut().for_each(|value| *value *= factor);
        }
    }
}

/// Each query's dot product of two `[pairs, LANES]`.
#[inline(always)]
fn dots(left: &[Lanes], right: &[Lanes], lanes: usize) -> Lanes {
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for ((sum, &left), &right) in sums[..lanes].iter_mut().zip(left).zip(right) {
            let ([a, b], [c, d]) = (split(left), split(right));
            *sum += a * c + b * d;
        }
    }
    sums
}

/// The blocks of keys that any of a `band` sees. They start on multiples of [`BLOCK`], or else on a whole pair.
fn blocks<Softmax>(band: &[Option<Held<Softmax>>]) -> impl Iterator<Item = Range<usize>> + use<Softmax> {
    let start = band.iter().flatten().map(|held| held.reach.start & !1).min().unwrap_or(0);
    let end = band.iter().flatten().map(|held| held.reach.end).max().unwrap_or(0);
    (start / BLOCK * BLOCK..end).step_by(BLOCK).map(move |first| first.max(start)..end.min(first + BLOCK))
}

/// One head, in a worker's buffers.
pub(super) struct Band<'a> {
    block: Block<'a>,
    held: &'a mut [f32],
}

impl<'a> Band<'a> {
    pub(super) fn new(inputs: HeadViews<'a>, head: usize, backward: bool, mut buffer: &'a mut [f32]) -> Self {
        let [keys, values, joined, scores, dscores, slopes, paired, held] =
            cut(&mut buffer, inputs.sizes.band_buffers(inputs.pattern, backward));
        let block = Block { inputs, head, first: 0, keys, values, joined, scores, dscores, slopes, paired };
        Self { block, held }
    }

    /// The next band of `tiles`, with their queries. Each starts with the `empty` softmax.
    fn next<Softmax>(
        &mut self,
        tiles: &mut impl Iterator<Item = usize>,
        backward: bool,
        empty: impl Fn() -> Softmax,
    ) -> (&mut Block<'a>, [Option<Held<'_, Softmax>>; BAND]) {
        let inputs = self.block.inputs;
        let mut tiles = tiles.take(inputs.sizes.band());
        let mut room = &mut *self.held;
        let band = std::array::from_fn(|_| {
            let tile = inputs.tile(self.block.head, tiles.next()?);
            let [results, queries, dout, joined_queries, joined_dout] =
                cut(&mut room, inputs.sizes.held_buffers(backward));
            self.block.load_rows(&tile, inputs.queries, queries, joined_queries);
            let reach = tile.keys.clone();
            Some(Held { tile, reach, softmax: empty(), results, queries, dout, joined_queries, joined_dout })
        });
        (&mut self.block, band)
    }

    /// Writes these `tiles` of the output, and of `totals` if there are any.
    ///
    /// # Safety
    /// The caller must own the tiles' rows of both.
    pub(super) unsafe fn forward(
        &mut self,
        tiles: impl Iterator<Item = usize>,
        out: ArrayView,
        totals: Option<ArrayView>,
    ) {
        let HeadViews { level, sizes, pattern, .. } = self.block.inputs;
        let mut tiles = tiles.peekable();
        while tiles.peek().is_some() {
            let (block, mut band) = self.next(&mut tiles, false, || Running::EMPTY);
            let count = band.iter().flatten().count();
            for keys in blocks(&band) {
                block.load_keys(&keys, false);
                let ahead = block.sources_after(&keys);
                for (index, held) in band.iter_mut().flatten().enumerate() {
                    if held.meets(&keys) {
                        block.forward(held, &ahead.map(|region| region.share(index, count)));
                    }
                }
            }
            // A query that sees no key has a total of zero, and gives zeros.
            let inverse = |total: f32| if total == 0.0 { 0.0 } else { total.recip() };
            for Held { tile, softmax, results, .. } in band.iter_mut().flatten() {
                vectorised!(level, {
                    let factors = softmax.rounded_totals.map(|total| inverse(total) * pattern.dropping.gain);
                    scale_rows(sizes, results, &factors[..tile.rows]);
                });
                // SAFETY: the caller's contract. The tile's queries have been copied.
                unsafe { block.store(tile, results, out) };
                let Some(totals) = totals else { continue };
                for (lane, start) in tile.starts(2).enumerate() {
                    // SAFETY: the caller's contract.
                    unsafe { totals.write(start, &[softmax.tops[lane], inverse(softmax.totals[lane])]) };
                }
            }
        }
    }

    /// Writes these `tiles` of `dqueries`, and adds their terms to `sums`: the keys' gradient and then the
    /// values', each `[length, columns]`.
    ///
    /// # Safety
    /// The caller must own the tiles' rows of `dqueries`.
    pub(super) unsafe fn backward(
        &mut self,
        tiles: impl Iterator<Item = usize>,
        given: Given,
        dqueries: ArrayView,
        sums: &mut [f32],
    ) {
        let HeadViews { level, sizes, .. } = self.block.inputs;
        let (dkeys, dvalues) = sums.split_at_mut(sums.len() / 2);
        let mut tiles = tiles.peekable();
        while tiles.peek().is_some() {
            let (block, mut band) = self.next(&mut tiles, true, || Finished::EMPTY);
            let count = band.iter().flatten().count();
            for Held { tile, softmax, results, dout, joined_dout, .. } in band.iter_mut().flatten() {
                block.load_rows(tile, given.dout, dout, joined_dout);
                // The mean of the weights' gradients is the output's dot product with its own.
                block.load_rows(tile, given.out, results, &mut []);
                softmax.means =
                    vectorised!(level, { dots(dout.as_chunks().0, results.as_chunks().0, tile.lanes()) });
                for (lane, start) in tile.starts(2).enumerate() {
                    (softmax.tops[lane], softmax.inverses[lane]) =
                        (given.totals[start], given.totals[start + 1]);
                }
            }
            for keys in blocks(&band) {
                block.load_keys(&keys, true);
                let [next_keys, next_values] = block.sources_after(&keys);
                let next = keys.end * sizes.columns()..sizes.length.min(keys.end + BLOCK) * sizes.columns();
                let ahead =
                    [next_keys, next_values, Region::of(&dkeys[next.clone()]), Region::of(&dvalues[next])];
                for (index, held) in band.iter_mut().flatten().enumerate() {
                    if held.meets(&keys) {
                        block.backward(
                            held,
                            [dkeys, dvalues],
                            ahead.map(|region| region.share(index, count)),
                        );
                    }
                }
            }
            for held in band.iter().flatten() {
                // SAFETY: the caller's contract. The tile's part of `dout` has been copied.
                unsafe { block.store(&held.tile, held.results, dqueries) };
            }
        }
    }
}
