//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{CrossEntropy, Weighting};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::{Array, total};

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
