//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{CrossEntropy, Weighting};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add_total, flag, keep_where, load, rows, times, usable};
use crate::backend::{Array, total};

impl PortableForm for CrossEntropy<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { logits, targets, ignore, weighting, gradient, totals } = *self;
        let [targets, used, bad] = usable(targets, logits.width(), ignore)?;
        let targets = targets.unsqueeze(1)?;
        let values = rows(logits)?;
        let shifted = values.broadcast_sub(&values.max_keepdim(1)?)?;
        let log_odds = shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(1)?.log()?)?;

        let classes = Tensor::arange(0, logits.width() as u32, values.device())?.unsqueeze(0)?;
        let one_hot = classes.broadcast_eq(&targets)?.to_dtype(DType::F32)?;
        let smoothing = f64::from(weighting.smoothing);
        let mut wanted = one_hot.affine(1.0 - smoothing, smoothing / logits.width() as f64)?;
        if let Some((weights, _)) = weighting.weights {
            wanted = wanted.broadcast_mul(&load(weights)?)?;
        }
        // A class that gets nothing may have a logit of minus infinity.
        let losses = keep_where(&wanted.ne(0.0)?, &(&wanted * &log_odds)?.neg()?)?;
        add_total(totals, total::LOSS, &keep_where(&used, &losses)?)?;
        add_total(totals, total::CORRECT, &values.argmax_keepdim(1)?.eq(&targets)?.minimum(&used)?)?;
        add_total(totals, total::SCORED, &used)?;
        flag(totals, &bad)?;
        let Some(scale) = gradient else { return Ok(()) };
        let predicted = log_odds.exp()?.broadcast_mul(&wanted.sum_keepdim(1)?)?;
        logits.store(&keep_where(&used, &times(&(predicted - wanted)?, scale)?)?)
    }
}

pub(crate) const CASES: &[Case] = &[("cross-entropy", cross_entropy), ("weighted cross-entropy", weighted)];

pub(crate) const LAYERS: &[Case] = &[
    ("cross-entropy, 64 rows of 49,152", |d| of_size(d, 64, 49_152)),
    ("cross-entropy, 2,048 rows of 1,001", |d| of_size(d, 2048, 1001)),
];

/// The totals as separate arrays, so that each is judged by its own size.
fn each_total(totals: &Array) -> Result<Vec<Array>> {
    (0..total::COUNT).map(|index| totals.narrow(index..index + 1)).collect()
}

fn cross_entropy(d: &mut Draw) -> Result<Vec<Array>> {
    let rows = d.size(30, 90);
    let classes = d.size(9, 3000);
    of_size(d, rows, classes)
}

fn of_size(d: &mut Draw, rows: usize, classes: usize) -> Result<Vec<Array>> {
    let logits =
        d.filled(&[rows, classes], d.dtype, |key, index| key.below(index, 64) as f32 / 2.0 + 60.0)?;
    let bound = classes + d.below(2);
    let targets = &d.integers(&[rows], DType::U32, bound)?;
    let totals = &d.backend.zeros(&[total::COUNT], DType::F64)?;
    let ignore = d.flip().then_some(0);
    let gradient = (d.below(4) > 0).then_some(0.5);
    d.backend.run(CrossEntropy { ignore, ..CrossEntropy::plain(&logits, targets, gradient, totals) })?;
    Ok([each_total(totals)?, vec![logits]].concat())
}

fn weighted(d: &mut Draw) -> Result<Vec<Array>> {
    let rows = d.size(30, 60);
    let classes = 1 + d.size(9, 700);
    let logits =
        d.filled(&[rows, classes], d.dtype, |key, index| key.below(index, 16) as f32 / 2.0 + 60.0)?;
    let targets = &d.integers(&[rows], DType::U32, classes)?;
    let totals = &d.backend.zeros(&[total::COUNT], DType::F64)?;
    let weights = &d.integers(&[classes], DType::F32, 4)?;
    let sum = weights.read::<f32>()?.iter().sum();
    let weighting =
        Weighting { smoothing: 0.1 * d.below(3) as f32, weights: (d.below(3) > 0).then_some((weights, sum)) };
    let plain = CrossEntropy::plain(&logits, targets, Some(0.5), totals);
    d.backend.run(CrossEntropy { ignore: Some(0), weighting, ..plain })?;
    Ok([each_total(totals)?, vec![logits]].concat())
}
