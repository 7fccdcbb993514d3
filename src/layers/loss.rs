//! Losses.
//!
//! A loss is an effect, not a value: any block may add to the step's loss, and nothing is computed
//! from it. Its gradient is therefore known in advance, so in training the loss is taken during
//! backward, together with its gradient, and a pass that only runs ahead skips it.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use super::linear::project;
use super::{Linear, check_ids};
use crate::autograd::{Phase, Session, Store};
use crate::error::require;
use crate::ops::column_sum::ColumnSum;
use crate::ops::cross_entropy::CrossEntropy;
use crate::ops::matmul::Gemm;
use crate::ops::{Array, total};
use crate::plan::Keep;
use crate::trace::LOSS;
use crate::{Context, Result, Value};

/// One target for each row of `x`, flat.
fn flat_targets(x: &Value, targets: &Value) -> Result<Array> {
    require!(x.array.width() > 0 && !x.dims().is_empty(), "cannot take a loss of shape {:?}", x.dims());
    check_ids(targets, &x.dims()[..x.dims().len() - 1], "targets")?;
    targets.array.reshape(&[x.array.height()])
}

/// Ranges of rows whose logits make one tile.
fn tiles(rows: usize, classes: usize, keep: Keep) -> impl Iterator<Item = Range<usize>> {
    let logits: usize = match keep {
        Keep::All => 20 << 20,
        Keep::Less => 5 << 20,
        Keep::Least => 1 << 20,
    };
    super::tiles(rows, logits / classes)
}

impl Context<'_> {
    /// Adds the sum of `terms` to the step's loss, which is then divided by the batch's count.
    ///
    /// This takes any loss that a [`Foreign`](super::Foreign) function computes. Give it a loss for
    /// each example, or their sum: one of Candle's means must first be multiplied by its count.
    pub fn add_loss(&mut self, terms: Value) -> Result<()> {
        self.layer(LOSS, None);
        self.gives(&[], DType::F32);
        let Value { array: terms, slot, .. } = self.cast(terms, DType::F32)?;
        let (dims, column) = (terms.dims().to_vec(), terms.reshape(&[terms.len(), 1])?);
        let count = move |session: &Session| {
            let sum = session.backend.zeros(&[1], DType::F32)?;
            session.backend.run(ColumnSum { x: &column, out: &sum })?;
            session.backend.add_into(&session.totals.narrow(total::LOSS..total::LOSS + 1)?, &sum)
        };
        if self.phase == Phase::Evaluate {
            return count(self.session);
        }
        self.record(move |b| {
            count(b.session)?;
            let gradient = b.backend.empty(&dims, DType::F32)?;
            if !b.backend.is_sizing() {
                gradient.pieces(Store::PIECE).try_for_each(|piece| {
                    let (_, piece) = piece?;
                    piece.store(&Tensor::full(b.session.loss_gradient, piece.len(), &Device::Cpu)?)
                })?;
            }
            b.add(slot, gradient)
        });
        Ok(())
    }

    /// Adds the cross-entropy of `logits`, `[.., classes]`, against `targets`, `[..]`, to the step's loss.
    ///
    /// Targets equal to `ignore` add nothing; say how many others there are with
    /// [`Batch::with_count`](crate::Batch::with_count). For many classes, [`Linear::cross_entropy`] is leaner.
    pub fn cross_entropy(&mut self, logits: Value, targets: Value, ignore: Option<u32>) -> Result<()> {
        self.layer(LOSS, None);
        self.gives(&[], DType::F32);
        let (targets, Value { array: logits, slot, .. }) =
            (flat_targets(&logits, &targets)?, self.activation(logits)?);
        if self.phase == Phase::Evaluate {
            let totals = &self.session.totals;
            return self.backend.run(CrossEntropy {
                logits: &logits,
                targets: &targets,
                ignore,
                gradient: None,
                totals,
            });
        }
        self.record(move |b| {
            let logits = if logits.is_sole() { logits } else { b.backend.copy(&logits, logits.dtype())? };
            let (gradient, totals) = (Some(b.session.loss_gradient), &b.session.totals);
            b.backend.run(CrossEntropy { logits: &logits, targets: &targets, ignore, gradient, totals })?;
            b.add(slot, logits)
        });
        Ok(())
    }
}

impl Linear {
    /// As [`Context::cross_entropy`] of this layer's output, but a tile of rows at a time, so that
    /// all the logits never exist at once and none are kept.
    pub fn cross_entropy(
        &self,
        cx: &mut Context,
        x: Value,
        targets: Value,
        ignore: Option<u32>,
    ) -> Result<()> {
        cx.layer("linear + loss", Some(self.weight));
        let (layer, targets, x) = (*self, flat_targets(&x, &targets)?, self.input(cx, x)?);
        let (dims, classes) = ([x.array.height(), x.array.width()], cx.parameter(self.weight).height());
        cx.gives(&[dims[0], classes], cx.dtype());
        let bias = self.bias.map(|bias| cx.parameter(bias).clone());
        let logits = move |session: &Session, x: &Array, weight: &Array, rows, gradient| {
            let (logits, targets) =
                (project(session.backend, x, weight, bias.as_ref())?, &targets.narrow(rows)?);
            let totals = &session.totals;
            session
                .backend
                .run(CrossEntropy { logits: &logits, targets, ignore, gradient, totals })
                .map(|()| logits)
        };
        if cx.phase == Phase::Evaluate {
            let (x, weight) = (x.array.reshape(&dims)?, cx.operand(self.weight)?);
            return tiles(dims[0], classes, Keep::Least).try_for_each(|rows| {
                logits(cx.session, &x.narrow(rows.clone())?, &weight, rows, None).map(drop)
            });
        }
        let Some(keep) = cx.keep() else { return Ok(()) };
        let (slot, saved) = (x.slot, x.saved());
        cx.record(move |b| {
            let x = saved(b.backend)?.reshape(&dims)?;
            let (weight, dx) =
                (b.operand(layer.weight, x.dtype())?, slot.map(|_| b.backend.empty_like(&x)).transpose()?);
            for rows in tiles(dims[0], classes, keep) {
                let x = x.narrow(rows.clone())?;
                let dy = logits(b.session, &x, &weight, rows.clone(), Some(b.session.loss_gradient))?;
                if let Some(dx) = &dx {
                    let out = &dx.narrow(rows)?;
                    b.backend.run(Gemm {
                        a: dy.matrix(),
                        b: weight.matrix(),
                        bias: None,
                        out,
                        accumulate: false,
                    })?;
                }
                layer.add_gradients(b, &x, &dy)?;
            }
            dx.map_or(Ok(()), |dx| b.add(slot, dx))
        });
        Ok(())
    }
}
