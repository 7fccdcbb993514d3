//! A linear layer's logits, made and scored a tile at a time, so that they never all exist and none are kept.

use super::tiling::{Tile, Tiling};
use crate::layers::Linear;
use crate::ops::{Array, Backend};
use crate::solver::Keep;
use crate::tape::{Backward, SlotId, WeightMatrix};
use crate::{Context, Result, Value};

/// Takes a tile, its logits and its targets. In a backward, it leaves the logits' gradient in their place.
pub(super) type Score<'a> = &'a dyn Fn(&Tile, &Array, &Array) -> Result<()>;

pub(super) struct TiledLogits {
    /// The layers whose outputs add up to the logits, each with its input: the layer itself, and its adapter's last.
    products: Vec<(Linear, Value)>,
    head: Head,
}

/// All that a tile needs beside the products.
struct Head {
    bias: Option<Array>,
    classes: usize,
    /// Flat.
    targets: Array,
    /// Rows with this target may be left out.
    ignore: Option<u32>,
}

/// One product in one pass.
struct Term<'a> {
    layer: Linear,
    matrix: WeightMatrix<'a>,
    /// As a matrix.
    x: Array,
}

impl<'a> Term<'a> {
    fn new(layer: Linear, matrix: WeightMatrix<'a>, x: &Array) -> Result<Self> {
        Ok(Self { layer, matrix, x: x.reshape(&[x.height(), x.width()])? })
    }
}

impl TiledLogits {
    /// There is one of `targets` for each row of `x`. The layer's row in the trace is of this `kind`.
    pub(super) fn new(
        cx: &mut Context,
        kind: &'static str,
        layer: Linear,
        x: Value,
        (targets, ignore): (Array, Option<u32>),
    ) -> Result<Self> {
        let x = layer.input(cx, x)?;
        let classes = cx.matrix(layer.weight).outputs();
        cx.gives(&[x.array.height(), classes], cx.dtype());
        let adapter = layer.low_rank(cx, x.clone())?;
        cx.layer(kind, Some(layer.weight));
        let bias = layer.bias.map(|bias| cx.parameter(bias).clone());
        let products = [(layer, x)].into_iter().chain(adapter).collect();
        Ok(Self { products, head: Head { bias, classes, targets, ignore } })
    }

    /// Whether a trained parameter lies behind them.
    pub(super) fn is_tracked(&self, cx: &Context) -> bool {
        self.products.iter().any(|(layer, x)| x.slot.is_some() || layer.is_trained(cx))
    }

    pub(super) fn forward(&self, cx: &Context, keep: Keep, score: Score) -> Result<()> {
        let terms =
            self.products.iter().map(|(layer, x)| Term::new(*layer, cx.matrix(layer.weight), &x.array));
        let terms = terms.collect::<Result<Vec<_>>>()?;
        let tiling = self.head.tiling(cx.backend, &terms, keep)?;
        tiling.each(cx.backend, |tile| self.head.score(&terms, tile, score).map(drop))
    }

    /// The backward, which holds only what the block keeps of the inputs.
    pub(super) fn saved(self, keep: Keep) -> impl FnOnce(&mut Backward, Score) -> Result<()> {
        let Self { products, head } = self;
        let slots: Vec<_> = products.iter().map(|(_, x)| x.slot).collect();
        let saved: Vec<_> = products.into_iter().map(|(layer, x)| (layer, x.saved())).collect();
        move |b, score| {
            let terms =
                saved.into_iter().map(|(layer, x)| Term::new(layer, b.matrix(layer.weight), &x(b.backend)?));
            let terms = terms.collect::<Result<Vec<_>>>()?;
            head.backward(b, &terms, &slots, keep, score)
        }
    }
}

impl Head {
    fn tiling(&self, backend: &Backend, terms: &[Term], keep: Keep) -> Result<Tiling> {
        let all = Tiling::new(backend, self.targets.len(), self.classes, keep);
        let inputs: Vec<&Array> = terms.iter().map(|term| &term.x).collect();
        match self.ignore {
            Some(ignore) => all.skipping(backend, (&self.targets, ignore), &inputs, self.classes),
            None => Ok(all),
        }
    }

    /// Gives each term's input, and what `score` has left of the logits.
    fn score(&self, terms: &[Term], tile: &Tile, score: Score) -> Result<(Vec<Array>, Array)> {
        let xs = terms.iter().map(|term| tile.take(&term.x)).collect::<Result<Vec<_>>>()?;
        let logits = terms[0].matrix.room(&xs[0])?;
        // The adapter's change goes in first, so that a small one does not vanish in 16 bits.
        for (index, (term, x)) in terms.iter().zip(&xs).enumerate().rev() {
            let bias = self.bias.as_ref().filter(|_| index == 0);
            term.matrix.project_into(x, bias, &logits, index + 1 < terms.len())?;
        }
        score(tile, &logits, &tile.take(&self.targets)?)?;
        Ok((xs, logits))
    }

    /// `slots` are those of the terms' inputs.
    fn backward(
        &self,
        b: &mut Backward,
        terms: &[Term],
        slots: &[Option<SlotId>],
        keep: Keep,
        score: Score,
    ) -> Result<()> {
        let tiling = self.tiling(b.backend, terms, keep)?;
        let skips = tiling.rows() < self.targets.len();
        let room =
            |x: &Array| if skips { b.backend.zeros(x.dims(), x.dtype()) } else { b.backend.empty_like(x) };
        let dxs = terms.iter().zip(slots).map(|(term, slot)| slot.map(|_| room(&term.x)).transpose());
        let dxs = dxs.collect::<Result<Vec<_>>>()?;
        tiling.each(b.backend, |tile| {
            let (xs, dy) = self.score(terms, tile, score)?;
            for ((term, x), dx) in terms.iter().zip(&xs).zip(&dxs) {
                if let Some(dx) = dx {
                    tile.fill(dx, |dx| term.matrix.project_back(&dy, dx, false))?;
                }
                term.layer.add_gradients(b, x, &dy, None)?;
            }
            Ok(())
        })?;
        slots.iter().zip(dxs).try_for_each(|(&slot, dx)| dx.map_or(Ok(()), |dx| b.add(slot, dx)))
    }
}
