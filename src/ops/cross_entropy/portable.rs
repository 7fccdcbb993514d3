//! In Candle's own operations.

use candle_core::{DType, Tensor};

use super::CrossEntropy;
use crate::Result;
use crate::backend::portable::{add_total, flag, keep_where, load, rows, times, usable};
use crate::backend::{PortableForm, total};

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
