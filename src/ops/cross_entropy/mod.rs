//! Cross-entropy, and its gradient in the logits' place.

#[cfg(any(feature = "cli", test))]
pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work, total};

/// Adds the loss, the hits and the number of the rows whose target is not `ignore` to `totals`; the
/// first of equal logits is the guess. With `gradient`, overwrites `logits` with that multiple of
/// the summed loss's gradient, which is zero in an ignored row.
pub(crate) struct CrossEntropy<'a> {
    pub logits: &'a Array,
    pub targets: &'a Array,
    pub ignore: Option<u32>,
    pub gradient: Option<f32>,
    pub totals: &'a Array,
}

impl Contract for CrossEntropy<'_> {
    fn is_void(&self) -> bool {
        self.logits.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { logits, targets, gradient, totals, .. } = *self;
        let dtype = list.activation_type(logits);
        if gradient.is_some() {
            list.writes(logits, dtype, logits.len());
        } else {
            list.reads(logits, dtype, logits.len());
        }
        list.reads(targets, DType::U32, logits.height());
        list.writes(totals, DType::F64, total::COUNT);
    }

    fn work(&self) -> Work {
        let Self { logits, .. } = *self;
        Work::over([logits, logits]).functions(logits.len())
    }
}
