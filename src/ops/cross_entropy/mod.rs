//! Cross-entropy, and its gradient in the logits' place.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work, total};

/// What each class counts for, as in PyTorch's `cross_entropy`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Weighting<'a> {
    /// The share of each target that is spread evenly over all the classes.
    pub smoothing: f32,
    /// f32 `[classes]`, with their sum. Without them, each weighs one.
    pub weights: Option<(&'a Array, f32)>,
}

impl Weighting<'_> {
    /// What a class gets of any target, for each unit of its weight, and what they all get together.
    fn spread(self, classes: usize) -> [f32; 2] {
        let each = self.smoothing / classes as f32;
        [each, self.weights.map_or(self.smoothing, |(_, sum)| each * sum)]
    }
}

/// Adds the loss, the hits and the number of the rows whose target is not `ignore` to `totals`; the
/// first of equal logits is the guess. With `gradient`, overwrites `logits` with that multiple of
/// the summed loss's gradient, which is zero in an ignored row.
pub(crate) struct CrossEntropy<'a> {
    pub logits: &'a Array,
    pub targets: &'a Array,
    pub ignore: Option<u32>,
    /// Of the loss and its gradient. The counts are not weighted.
    pub weighting: Weighting<'a>,
    pub gradient: Option<f32>,
    pub totals: &'a Array,
}

impl<'a> CrossEntropy<'a> {
    /// With no target ignored, and every class counting the same.
    pub(super) fn plain(
        logits: &'a Array,
        targets: &'a Array,
        gradient: Option<f32>,
        totals: &'a Array,
    ) -> Self {
        Self { logits, targets, ignore: None, weighting: Weighting::default(), gradient, totals }
    }
}

impl Contract for CrossEntropy<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { logits, targets, weighting, gradient, totals, .. } = *self;
        list.void_if(logits.is_empty());
        let dtype = list.activation_type(logits);
        if gradient.is_some() {
            list.writes(logits, dtype, logits.len());
        } else {
            list.reads(logits, dtype, logits.len());
        }
        list.reads(targets, DType::U32, logits.height());
        list.writes(totals, DType::F64, total::COUNT);
        list.reads(weighting.weights.map(|(weights, _)| weights), DType::F32, logits.width());
        Work::over([logits, logits]).functions(logits.len())
    }
}
