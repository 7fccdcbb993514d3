//! Causal attention with grouped queries, a tile of scores at a time.
//!
//! The queries that share a key head are taken together, as rows in the order (position, head). A
//! tile is a run of positions against the keys up to its last, so the masked half is mostly skipped.
//! Backward computes each tile again.

use std::ops::Range;

use candle_core::DType;

use crate::error::require;
use crate::ops::copy::{CopyInto, Zero};
use crate::ops::matmul::Gemm;
use crate::ops::softmax::{CausalSoftmax, SoftmaxGradient};
use crate::ops::{Array, Backend, Matrix};
use crate::{Context, Result, Value};

/// The fewest positions in a tile, so that long sequences still make efficient products.
const LEAST_STEPS: usize = 16;

/// One attention's inputs, and how they are cut.
struct Tiles {
    queries: Array,
    keys: Array,
    values: Array,
    /// Of one head.
    width: usize,
    /// Query heads for each key head.
    group: usize,
    /// The most scores in a tile. It never falls as a length grows, so the largest batch takes most.
    room: usize,
}

/// One key head of one example.
#[derive(Clone, Copy)]
struct Head {
    example: usize,
    index: usize,
}

impl Head {
    /// The example's first `steps` rows of `all`.
    fn rows(self, all: &Array, steps: usize) -> Result<Array> {
        all.narrow(self.example..self.example + 1)?.reshape(&all.dims()[1..])?.narrow(0..steps)
    }

    fn columns(self, rows: &Array, width: usize) -> Matrix<'_> {
        rows.matrix().columns(self.index * width..(self.index + 1) * width)
    }

    /// Copies this head's columns of `all` to `own`, or with `back` the other way.
    fn copy(self, backend: &Backend, all: &Array, own: &Array, back: bool) -> Result<()> {
        let steps = all.dims()[1];
        let rows = self.rows(all, steps)?;
        let own = own.reshape(&[steps, own.len() / steps])?;
        let columns = self.columns(&rows, own.width());
        let [from, to] = if back { [own.matrix(), columns] } else { [columns, own.matrix()] };
        backend.run(CopyInto { from, to, accumulate: false })
    }
}

fn multiply(backend: &Backend, a: Matrix, b: Matrix, out: &Array, accumulate: bool) -> Result<()> {
    backend.run(Gemm { a, b, bias: None, out, accumulate })
}

/// The start of a flat `buffer` as a matrix.
fn part(buffer: &Array, dims: [usize; 2]) -> Result<Array> {
    buffer.narrow(0..dims[0] * dims[1])?.reshape(&dims)
}

impl Tiles {
    /// Calls `visit` on every head. They all cost the same, so a sizer needs only one.
    fn each_head(
        &self,
        backend: &Backend,
        name: &'static str,
        visit: impl Fn(Head) -> Result<()>,
    ) -> Result<()> {
        let heads = self.keys.width() / self.width;
        let sizes = [self.queries.dims()[1], self.keys.dims()[1], heads, self.group, self.width];
        let count = self.keys.dims()[0] * heads;
        backend.repeat(count, (name, &sizes, self.queries.dtype()), |head| {
            visit(Head { example: head / heads, index: head % heads })
        })
    }

    /// Each tile's rows of a head's queries, and how many keys the last of them sees.
    fn spans(&self) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let steps = self.queries.dims()[1];
        let keys = self.keys.dims()[1];
        let group = self.group;
        let count = steps.div_ceil(self.room / (group * keys));
        let edge = move |tile| steps * tile / count;
        (0..count)
            .map(move |tile| (edge(tile) * group..edge(tile + 1) * group, keys - steps + edge(tile + 1)))
    }

    fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    /// Room for one head's queries.
    fn query_buffer(&self, backend: &Backend) -> Result<Array> {
        backend.empty(&[self.queries.dims()[1] * self.group, self.width], self.queries.dtype())
    }

    /// Room for a tile's scores, which are f32, and for its weights.
    fn score_buffers(&self, backend: &Backend) -> Result<[Array; 2]> {
        Ok([backend.empty(&[self.room], DType::F32)?, backend.empty(&[self.room], self.queries.dtype())?])
    }

    /// A tile's scores and weights, in `buffers`.
    fn weigh(
        &self,
        backend: &Backend,
        queries: &Array,
        keys: Matrix,
        buffers: &[Array; 2],
    ) -> Result<[Array; 2]> {
        let dims = [queries.height(), keys.size().0];
        let scores = part(&buffers[0], dims)?;
        let weights = part(&buffers[1], dims)?;
        multiply(backend, queries.matrix(), keys.t(), &scores, false)?;
        let group = self.group;
        let scale = self.scale();
        backend.run(CausalSoftmax { scores: &scores, group, scale, weights: &weights })?;
        Ok([scores, weights])
    }

    fn forward(&self, backend: &Backend) -> Result<Array> {
        let out = backend.empty_like(&self.queries)?;
        let own = self.query_buffer(backend)?;
        let buffers = self.score_buffers(backend)?;
        self.each_head(backend, "causal attention", |head| {
            head.copy(backend, &self.queries, &own, false)?;
            for (rows, seen) in self.spans() {
                let tile = own.narrow(rows)?;
                let keys = head.rows(&self.keys, seen)?;
                let values = head.rows(&self.values, seen)?;
                let [_, weights] = self.weigh(backend, &tile, head.columns(&keys, self.width), &buffers)?;
                // A tile's queries have served, so its result takes their place.
                multiply(backend, weights.matrix(), head.columns(&values, self.width), &tile, false)?;
            }
            head.copy(backend, &out, &own, true)
        })?;
        Ok(out)
    }

    /// The gradients of the queries, the keys and the values.
    fn backward(self, backend: &Backend, dy: Array) -> Result<[Array; 3]> {
        // A head's part of each gradient is written only after that part of what it overwrites is read.
        let all = [backend.reuse(&dy)?, backend.reuse(&self.keys)?, backend.reuse(&self.values)?];
        let queries = self.query_buffer(backend)?;
        let gradient = self.query_buffer(backend)?;
        let sum = || backend.empty(&[self.keys.dims()[1], self.width], DType::F32);
        let dkeys = sum()?;
        let dvalues = sum()?;
        let buffers = self.score_buffers(backend)?;
        self.each_head(backend, "causal attention's backward", |head| {
            head.copy(backend, &self.queries, &queries, false)?;
            head.copy(backend, &dy, &gradient, false)?;
            [&dkeys, &dvalues].into_iter().try_for_each(|out| backend.run(Zero { out }))?;
            for (rows, seen) in self.spans() {
                let tile = queries.narrow(rows.clone())?;
                let dtile = gradient.narrow(rows)?;
                let keys = head.rows(&self.keys, seen)?;
                let values = head.rows(&self.values, seen)?;
                let [keys, values] = [&keys, &values].map(|rows| head.columns(rows, self.width));
                let [dweights, weights] = &self.weigh(backend, &tile, keys, &buffers)?;
                multiply(backend, weights.matrix().t(), dtile.matrix(), &dvalues.narrow(0..seen)?, true)?;
                multiply(backend, dtile.matrix(), values.t(), dweights, false)?;
                let dscores = weights;
                backend.run(SoftmaxGradient { weights, dweights, scale: self.scale(), dscores })?;
                multiply(backend, dscores.matrix().t(), tile.matrix(), &dkeys.narrow(0..seen)?, true)?;
                multiply(backend, dscores.matrix(), keys, &dtile, false)?;
            }
            for (all, own) in all.iter().zip([&gradient, &dkeys, &dvalues]) {
                head.copy(backend, all, own, true)?;
            }
            Ok(())
        })?;
        Ok(all)
    }
}

impl Context<'_> {
    /// Scaled dot-product attention in which each position sees itself and those before it.
    ///
    /// Queries `[B, T, heads * head_width]`, and keys and values `[B, S, key_heads * head_width]`, to the
    /// shape of the queries.
    ///
    /// ```
    /// # mod example { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/common/doctest.rs")); }
    /// # use example::*;
    /// # let inputs = [floats(&[2, 5, 16]), floats(&[2, 5, 8]), floats(&[2, 5, 8])];
    /// # run(Parameters::new(), inputs, move |cx, [queries, keys, values]| {
    /// // In a block, with queries: [2, 5, 16], keys: [2, 5, 8], values: [2, 5, 8]
    /// let y = cx.causal_attention(queries, keys, values, 4)?;
    /// assert_eq!(y.dims(), [2, 5, 16]);
    /// # Ok(()) })?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// `heads` is a multiple of `key_heads`. If `S` is more than `T`, the queries are those of the last
    /// positions. No scores are kept for the backward.
    pub fn causal_attention(
        &mut self,
        queries: Value,
        keys: Value,
        values: Value,
        head_width: usize,
    ) -> Result<Value> {
        let [batch, steps, width] = queries.array.shape("attention's queries")?;
        let [examples, length, key_width] = keys.array.shape("attention's keys")?;
        require!(
            keys.dims() == values.dims()
                && examples == batch
                && (1..=length).contains(&steps)
                && width.min(key_width) > 0
                && key_width.is_multiple_of(head_width)
                && width.is_multiple_of(key_width),
            "attention with heads of {head_width} cannot take queries {:?}, keys {:?} and values {:?}",
            queries.dims(),
            keys.dims(),
            values.dims()
        );
        self.layer("causal attention", None);
        let inputs = [self.activation(queries)?, self.activation(keys)?, self.activation(values)?];
        let slots = inputs.each_ref().map(|input| input.slot);
        let group = width / key_width;
        let [queries, keys, values] = inputs.map(|input| input.array);
        let wanted = (self.backend.kernels().tile_elements() / 8).max(LEAST_STEPS * group * length);
        let room = wanted.min(steps.saturating_mul(group * length));
        let tiles = Tiles { queries, keys, values, width: head_width, group, room };
        let out = tiles.forward(self.backend)?;
        Ok(self.result(out, slots.iter().any(Option::is_some), move |b, dy| {
            let gradients = tiles.backward(b.backend, dy)?;
            slots.into_iter().zip(gradients).try_for_each(|(slot, term)| b.add(slot, term))
        }))
    }
}
