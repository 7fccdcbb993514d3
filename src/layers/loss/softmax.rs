//! Losses.
//!
//! A loss is an effect, not a value: any block may add to the step's loss, and nothing is computed
//! from it. Its gradient is therefore known in advance, so in training the loss is taken during
//! backward, together with its gradient, and a pass that only runs ahead skips it.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use super::scoring::Scoring;
use crate::error::require;
use crate::layers::{Linear, check_ids};
use crate::ops::column_sum::ColumnSum;
use crate::ops::{Array, Backend, total};
use crate::params::PIECE;
use crate::solver::Keep;
use crate::tape::{Backward, Loss, Phase, Scorer, Session, SlotId, Use, WeightMatrix};
use crate::trace::LOSS;
use crate::{Context, Result, Value};

/// One target for each row of `x`, flat. It tells the session that they are scored.
fn flat_targets(cx: &Context, x: &Value, targets: &Value) -> Result<Array> {
    require!(x.array.width() > 0 && !x.dims().is_empty(), "cannot take a loss of shape {:?}", x.dims());
    check_ids(targets, &x.dims()[..x.dims().len() - 1], "targets")?;
    cx.session.note_use(|| Use::Loss(targets.array.clone()));
    targets.array.reshape(&[x.array.height()])
}

/// Ranges of rows whose logits make one tile.
fn tiles(
    backend: &Backend,
    rows: usize,
    classes: usize,
    keep: Keep,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let (logits, share): (usize, usize) = match keep {
        Keep::All => (20 << 20, 1),
        Keep::Less => (5 << 20, 4),
        Keep::Least => (1 << 20, 16),
    };
    // Each tile passes over the weight and its gradient. A GPU needs many rows to pay for that, however
    // many classes there are, and gets up to 16 times the logits for them.
    let wanted = (backend.kernels().product_rows() / share).min(16 * logits / classes);
    crate::layers::tiles(rows, wanted.max(logits / classes))
}

impl Context<'_> {
    /// Adds the sum of `terms` to the step's loss, divided by the batch's [count](crate::Batch::with_count), which
    /// by default is the first dimension of its first tensor.
    ///
    /// `terms` may have any shape.
    ///
    /// ```
    #[doc = in_block!(terms: [3])]
    /// cx.add_loss(terms)?;
    #[doc = end_block!()]
    /// ```
    ///
    /// This takes any loss that a [`Foreign`](crate::layers::Foreign) function computes. Give it a loss for
    /// each example, or their sum: for one of Candle's means, use [`Self::add_mean_loss`].
    pub fn add_loss(&mut self, terms: Value) -> Result<()> {
        self.layer(LOSS, None);
        self.gives(&[], DType::F32);
        let Value { array: terms, slot, .. } = self.cast(terms, DType::F32)?;
        self.session.note_use(|| Use::Loss(terms.clone()));
        let dims = terms.dims().to_vec();
        let column = terms.reshape(&[terms.len(), 1])?;
        let loss = self.batch_loss();
        let count = move |session: &Session| {
            session.enter_loss(loss)?;
            let out = &session.totals.narrow(total::LOSS..total::LOSS + 1)?;
            session.backend.run(ColumnSum { x: &column, out })
        };
        if self.phase == Phase::Evaluate {
            return count(self.session);
        }
        self.record(move |b| {
            count(b.session)?;
            let gradient = b.backend.empty(&dims, DType::F32)?;
            if !b.backend.is_sizing() {
                let factor = b.session.loss_gradient(loss)?;
                gradient.pieces(PIECE).try_for_each(|piece| {
                    let (_, piece) = piece?;
                    piece.store(&Tensor::full(factor, piece.len(), &Device::Cpu)?)
                })?;
            }
            b.add(slot, gradient)
        });
        Ok(())
    }

    /// Adds the cross-entropy of `logits`, `[.., classes]`, against `targets`, `[..]`, to the step's loss.
    ///
    /// ```
    #[doc = in_block!(logits: [3, 10], targets: u32 [3])]
    /// cx.cross_entropy(logits, targets, None)?;
    #[doc = end_block!()]
    /// ```
    ///
    /// It is the mean over the targets that are not `ignore`, unless the batch has a
    /// [count](crate::Batch::with_count). For many classes, [`Linear::cross_entropy`] is leaner.
    /// [`CrossEntropy`](crate::layers::CrossEntropy) has label smoothing and class weights.
    pub fn cross_entropy(&mut self, logits: Value, targets: Value, ignore: Option<u32>) -> Result<()> {
        self.score(logits, targets, Scoring::plain(ignore))
    }

    pub(super) fn score(&mut self, logits: Value, targets: Value, scoring: Scoring) -> Result<()> {
        self.layer(LOSS, None);
        self.gives(&[], DType::F32);
        let targets = flat_targets(self, &logits, &targets)?;
        let loss = scoring.loss(self, Scorer::Logits(logits.array.width()), &targets)?;
        let Value { array: logits, slot, .. } = self.activation(logits)?;
        if self.phase == Phase::Evaluate {
            self.session.enter_loss(loss)?;
            return scoring.run(self.session, &logits, &targets, None);
        }
        self.record(move |b| {
            let logits = if logits.is_sole() { logits } else { b.backend.copy(&logits, logits.dtype())? };
            b.session.enter_loss(loss)?;
            scoring.run(b.session, &logits, &targets, Some(b.session.loss_gradient(loss)?))?;
            b.add(slot, logits)
        });
        Ok(())
    }
}

impl Linear {
    /// As [`Context::cross_entropy`] of this layer's output, but a tile of rows at a time, so that
    /// all the logits never exist at once and none are kept.
    ///
    /// `x` is `[.., inputs]`, and `targets` u32 `[..]`.
    ///
    /// ```
    /// let mut parameters = Parameters::new();
    /// let head = Linear::new(&mut parameters, "head", 8, 100)?;
    #[doc = in_block!(parameters; x: [2, 5, 8], targets: u32 [2, 5])]
    /// head.cross_entropy(cx, x, targets, None)?;
    #[doc = end_block!()]
    /// ```
    pub fn cross_entropy(
        &self,
        cx: &mut Context,
        x: Value,
        targets: Value,
        ignore: Option<u32>,
    ) -> Result<()> {
        self.score(cx, x, targets, Scoring::plain(ignore))
    }

    pub(super) fn score(&self, cx: &mut Context, x: Value, targets: Value, scoring: Scoring) -> Result<()> {
        cx.layer("linear + loss", Some(self.weight));
        let targets = flat_targets(cx, &x, &targets)?;
        let x = self.input(cx, x)?;
        let classes = cx.matrix(self.weight).outputs();
        cx.gives(&[x.array.height(), classes], cx.dtype());
        let adapter = self.low_rank(cx, x.clone())?;
        cx.layer("linear + loss", Some(self.weight));
        let bias = self.bias.map(|bias| cx.parameter(bias).clone());
        let loss = scoring.loss(cx, Scorer::Layer(self.weight), &targets)?;
        let loss = TiledLoss { loss, bias, targets, scoring, classes };
        let products = [(*self, x)].into_iter().chain(adapter);
        if cx.phase == Phase::Evaluate {
            let terms = products.map(|(layer, x)| Term::new(layer, cx.matrix(layer.weight), &x.array));
            return loss.evaluate(cx.session, &terms.collect::<Result<Vec<_>>>()?);
        }
        let Some(keep) = cx.keep() else { return Ok(()) };
        let saved: Vec<_> = products.map(|(layer, x)| (layer, x.slot, x.saved())).collect();
        cx.record(move |b| {
            let slots: Vec<_> = saved.iter().map(|&(_, slot, _)| slot).collect();
            let terms = saved
                .into_iter()
                .map(|(layer, _, x)| Term::new(layer, b.matrix(layer.weight), &x(b.backend)?));
            let terms = terms.collect::<Result<Vec<_>>>()?;
            loss.backward(b, &terms, &slots, keep)
        });
        Ok(())
    }
}

/// One of the products that add up to the logits: the layer's own, or its adapter's.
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

/// The cross-entropy of a linear layer's output.
struct TiledLoss {
    loss: Loss,
    bias: Option<Array>,
    targets: Array,
    scoring: Scoring,
    classes: usize,
}

impl TiledLoss {
    /// Adds the loss of these `rows` to the totals. With `gradient`, gives that of their logits.
    fn score(
        &self,
        session: &Session,
        terms: &[Term],
        rows: Range<usize>,
        gradient: Option<f32>,
    ) -> Result<Array> {
        let logits = terms[0].matrix.project(&terms[0].x.narrow(rows.clone())?, self.bias.as_ref())?;
        for term in &terms[1..] {
            term.matrix.project_into(&term.x.narrow(rows.clone())?, None, &logits, true)?;
        }
        session.enter_loss(self.loss)?;
        self.scoring.run(session, &logits, &self.targets.narrow(rows)?, gradient)?;
        Ok(logits)
    }

    fn evaluate(&self, session: &Session, terms: &[Term]) -> Result<()> {
        let tiles = tiles(session.backend, self.targets.len(), self.classes, Keep::Least);
        session.backend.each_tile(tiles, |rows| self.score(session, terms, rows, None).map(drop))
    }

    /// `slots` are those of the terms' inputs.
    fn backward(self, b: &mut Backward, terms: &[Term], slots: &[Option<SlotId>], keep: Keep) -> Result<()> {
        let room =
            |(term, slot): (&Term, &Option<SlotId>)| slot.map(|_| b.backend.empty_like(&term.x)).transpose();
        let dxs = terms.iter().zip(slots).map(room).collect::<Result<Vec<_>>>()?;
        b.backend.each_tile(tiles(b.backend, self.targets.len(), self.classes, keep), |rows| {
            let dy = self.score(b.session, terms, rows.clone(), Some(b.session.loss_gradient(self.loss)?))?;
            for (term, dx) in terms.iter().zip(&dxs) {
                if let Some(dx) = dx {
                    term.matrix.project_back(&dy, &dx.narrow(rows.clone())?, false)?;
                }
                term.layer.add_gradients(b, &term.x.narrow(rows.clone())?, &dy)?;
            }
            Ok(())
        })?;
        slots.iter().zip(dxs).try_for_each(|(&slot, dx)| dx.map_or(Ok(()), |dx| b.add(slot, dx)))
    }
}
