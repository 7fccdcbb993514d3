//! Losses that compare each prediction with its own target.

pub(super) mod check;
mod cpu;
mod cuda;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work, total};

/// The kernels number them in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub(crate) enum Measure {
    Squared,
    /// Its gradient is zero where the two are equal.
    Absolute,
    /// Of a logit, against a probability.
    BinaryCrossEntropy,
}

/// Adds the summed loss to `totals`, and writes those gradients that are asked for, times `scale`.
///
/// The predictions and the targets each have any activations' type, as does its gradient, which may be it.
pub(crate) struct Distance<'a> {
    pub measure: Measure,
    pub predictions: &'a Array,
    pub targets: &'a Array,
    pub scale: f32,
    pub dpredictions: Option<&'a Array>,
    pub dtargets: Option<&'a Array>,
    pub totals: &'a Array,
}

impl Contract for Distance<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { measure, predictions, targets, dpredictions, dtargets, totals, .. } = *self;
        list.void_if(predictions.is_empty());
        let len = predictions.len();
        for (values, gradient) in [(predictions, dpredictions), (targets, dtargets)] {
            let dtype = list.activation_type(values);
            list.in_place(|list| {
                list.reads(values, dtype, len);
                list.writes(gradient, dtype, len);
            });
        }
        list.writes(totals, DType::F64, total::COUNT);
        let functions = if measure == Measure::BinaryCrossEntropy { 2 * len } else { 0 };
        let arrays = [predictions, targets].into_iter().chain(dpredictions).chain(dtargets);
        Work::over(arrays).functions(functions)
    }
}
