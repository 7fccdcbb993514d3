//! What each of a step's losses is divided by.
//!
//! A count that the batch gives divides them all. With none, each loss is a mean over its own targets in the whole
//! batch. Those are counted in the forward, since every block's forward comes before the first backward.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Context, Parameter, Session};
use crate::Result;
use crate::ops::distance::Measure;
use crate::ops::{Array, total};

/// A loss's place among a session's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Loss(usize);

/// Adds up what some targets count for in their mean.
pub(crate) type Weigh<'a> = &'a dyn Fn(&Array) -> Result<f64>;

/// Tells one way of scoring targets from another.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scorer {
    /// A cross-entropy over this many classes.
    Logits(usize),
    /// That of the linear layer with this weight.
    Layer(Parameter),
    Distance(Measure),
}

#[derive(Default)]
struct Mean {
    /// How its targets are scored and the buffer that they lie in, and the elements that they span.
    targets: Option<((Scorer, u64), Range<usize>)>,
    /// Its targets in the whole batch, as far as shapes tell or the processes have told each other.
    count: f64,
    /// Its targets in this process, where their values decide. `None` if they do not.
    own_count: Option<f64>,
    /// This process's part of the summed loss.
    sum: f64,
}

impl Mean {
    /// Takes in targets that are another span of the same `source`, as those of a recurrent layer's blocks are.
    fn extend(&mut self, source: (Scorer, u64), span: &Range<usize>) -> bool {
        let Some((_, own)) = self.targets.as_mut().filter(|own| own.0 == source) else { return false };
        let is_apart = span.start >= own.end || span.end <= own.start;
        if is_apart {
            *own = own.start.min(span.start)..own.end.max(span.end);
        }
        is_apart
    }
}

/// One session's losses.
pub(crate) struct Means {
    /// The first is that of all the terms which the batch's count divides.
    losses: Vec<Mean>,
    batch_count: f64,
    is_count_given: bool,
    /// The rows of the whole batch, in all the processes.
    whole_rows: usize,
    /// By block and turn: each call's loss, and the first row of the last micro-batch that it has counted.
    calls: BTreeMap<(usize, u64), (Loss, usize)>,
    /// What the batch counts for beside others: the most targets of any loss. Known once all are counted.
    weight: Option<f64>,
    /// The loss that the totals are gaining, and what they had before it.
    running: Option<(Loss, f64)>,
}

impl Means {
    pub(crate) fn new(batch_count: usize, is_count_given: bool, whole_rows: usize) -> Self {
        Self {
            losses: vec![Mean::default()],
            batch_count: batch_count as f64,
            is_count_given,
            whole_rows,
            calls: BTreeMap::new(),
            weight: None,
            running: None,
        }
    }

    /// Gives the loss that ran last what the totals have gained since it began.
    fn credit(&mut self, total: f64) {
        if let Some((Loss(place), before)) = self.running {
            self.losses[place].sum += total - before;
        }
    }
}

/// What to divide a sum over `count` targets by. With no targets the sum is zero, and stays so.
pub(crate) fn divisor(count: f64) -> f64 {
    if count > 0.0 { count } else { 1.0 }
}

impl Context<'_> {
    /// The loss of terms that are divided by the batch's count.
    pub(crate) fn batch_loss(&self) -> Loss {
        let means = &mut *self.session.means.borrow_mut();
        means.losses[0].count = means.batch_count;
        Loss(0)
    }

    /// The loss that is a mean over `targets`. Each counts once, unless there is a way to `weigh` them.
    pub(crate) fn mean_loss(
        &mut self,
        scorer: Scorer,
        targets: &Array,
        weigh: Option<Weigh>,
    ) -> Result<Loss> {
        let session = self.session;
        self.weighs_targets |= weigh.is_some();
        if session.means.borrow().is_count_given {
            return Ok(self.batch_loss());
        }
        self.losses += 1;
        let call = (self.block, self.losses);
        let means = &mut *session.means.borrow_mut();
        let earlier = means.calls.get(&call).copied();
        let loss = earlier.map(|(loss, _)| loss).unwrap_or_else(|| {
            let source = (scorer, targets.allocation().0);
            let span = targets.span();
            let place = means.losses.iter_mut().position(|mean| mean.extend(source, &span));
            Loss(place.unwrap_or_else(|| {
                means.losses.push(Mean { targets: Some((source, span)), ..Mean::default() });
                means.losses.len() - 1
            }))
        });

        let first_row = session.first_row.get();
        means.calls.insert(call, (loss, first_row));
        let mean = &mut means.losses[loss.0];
        match weigh {
            // A batch is cut or dealt out only if its losses' terms are in proportion to its rows.
            None if earlier.is_none() => {
                mean.count +=
                    targets.len() as f64 * means.whole_rows as f64 / session.piece_rows.get() as f64;
            }
            Some(weigh) if means.weight.is_none() && earlier.is_none_or(|(_, row)| row != first_row) => {
                let has_values = !self.backend.is_sizing() && !session.is_idle();
                *mean.own_count.get_or_insert(0.0) += if has_values { weigh(targets)? } else { 0.0 };
            }
            _ => {}
        }
        Ok(loss)
    }
}

impl Session<'_> {
    /// Ends the counting, and gives what the batch counts for beside others. Every process must call it.
    pub(crate) fn settle_counts(&self) -> Result<f64> {
        let means = &mut *self.means.borrow_mut();
        if let Some(weight) = means.weight {
            return Ok(weight);
        }
        let mut counts: Vec<f64> = means.losses.iter().filter_map(|mean| mean.own_count).collect();
        if let Some(processes) = self.backend.processes().filter(|_| !self.backend.is_sizing())
            && !counts.is_empty()
        {
            processes.sum(&mut counts)?;
        }
        for (mean, count) in means.losses.iter_mut().filter(|mean| mean.own_count.is_some()).zip(counts) {
            mean.count += count;
        }
        let most = means.losses.iter().map(|mean| mean.count).fold(0.0, f64::max);
        Ok(*means.weight.insert(if means.losses.len() > 1 { most } else { means.batch_count }))
    }

    /// Says that the totals are about to gain a sum of `loss`. Only a change of loss waits for the device.
    pub(crate) fn enter_loss(&self, loss: Loss) -> Result<()> {
        let means = &mut *self.means.borrow_mut();
        match means.running {
            None => means.running = Some((loss, 0.0)),
            Some((running, _)) if running != loss && !self.backend.is_sizing() => {
                let total = self.totals.read::<f64>()?[total::LOSS];
                means.credit(total);
                means.running = Some((loss, total));
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// What the gradient of a sum of `loss` is multiplied by.
    pub(crate) fn loss_gradient(&self, loss: Loss) -> Result<f32> {
        let weight = divisor(self.settle_counts()?);
        let share = weight / divisor(self.means.borrow().losses[loss.0].count);
        Ok(self.loss_scale / self.divisor.unwrap_or(weight) as f32 * share as f32)
    }

    /// The totals, and the number that divides their loss into the sum of the losses' means.
    pub(crate) fn read_totals(&self) -> Result<(Vec<f64>, f64)> {
        let weight = self.settle_counts()?;
        let mut totals = self.totals.read::<f64>()?;
        let means = &mut *self.means.borrow_mut();
        means.credit(totals[total::LOSS]);
        let weighted = means.losses.iter().map(|mean| mean.sum * (divisor(weight) / divisor(mean.count)));
        totals[total::LOSS] = weighted.sum();
        Ok((totals, weight))
    }
}
