//! In Candle's own operations.

use candle_core::{DType, Tensor};

use super::CrossEntropy;
use crate::Result;
use crate::backend::portable::{add_total, flag, keep_where, rows, times, usable};
use crate::backend::{PortableForm, total};

impl PortableForm for CrossEntropy<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { logits, targets, ignore, gradient, totals } = *self;
        let [targets, used, bad] = usable(targets, logits.width(), ignore)?;
        let targets = targets.unsqueeze(1)?;
        let values = rows(logits)?;
        let shifted = values.broadcast_sub(&values.max_keepdim(1)?)?;
        let log_odds = shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(1)?.log()?)?;
        add_total(totals, total::LOSS, &keep_where(&used, &log_odds.gather(&targets, 1)?.neg()?)?)?;
        add_total(totals, total::CORRECT, &values.argmax_keepdim(1)?.eq(&targets)?.minimum(&used)?)?;
        add_total(totals, total::SCORED, &used)?;
        flag(totals, &bad)?;
        let Some(scale) = gradient else { return Ok(()) };
        let classes = Tensor::arange(0, logits.width() as u32, values.device())?.unsqueeze(0)?;
        let one_hot = classes.broadcast_eq(&targets)?.to_dtype(DType::F32)?;
        logits.store(&keep_where(&used, &times(&(log_odds.exp()? - one_hot)?, scale)?)?)
    }
}
