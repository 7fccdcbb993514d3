//! Logits `[.., classes]` and targets `[..]` to a loss, with smoothing and class weights.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::scoring::{ClassWeights, Scoring};
use crate::error::require;
use crate::layers::Linear;
use crate::{Context, Result, Value};

/// A cross-entropy with the options of `torch.nn.CrossEntropyLoss`.
///
/// Logits `[.., classes]` and u32 targets `[..]`.
///
/// ```no_run
/// let loss = CrossEntropy::new().label_smoothing(0.1).class_weights(&[0.5, 0.5, 2.0]);
#[doc = in_block!(logits: [4, 3], targets: u32 [4])]
/// loss.of_logits(cx, logits, targets)?;
#[doc = end_block!()]
/// ```
///
/// It adds PyTorch's mean to the step's loss. If the batch has a [count](crate::Batch::with_count), it adds the sum
/// divided by that.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    ignore: Option<u32>,
    smoothing: f32,
    weights: Option<Arc<[f32]>>,
}

impl CrossEntropy {
    /// With no options, as [`Context::cross_entropy`].
    pub fn new() -> Self {
        Self::default()
    }

    /// The same loss, to which targets equal to `id` add nothing.
    pub fn ignore(self, id: u32) -> Self {
        Self { ignore: Some(id), ..self }
    }

    /// The same loss, with `share` of each target, from 0 to 1, spread evenly over all the classes.
    pub fn label_smoothing(self, share: f32) -> Self {
        Self { smoothing: share, ..self }
    }

    /// The same loss, with each class's part multiplied by its weight. The accuracy is not weighted.
    ///
    /// As in PyTorch, the mean divides by the sum of the targets' weights.
    pub fn class_weights(self, weights: &[f32]) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// Adds the loss of `logits` to the step's.
    pub fn of_logits(&self, cx: &mut Context, logits: Value, targets: Value) -> Result<()> {
        let scoring = self.scoring(cx, logits.array.width())?;
        cx.score(logits, targets, scoring)
    }

    /// Adds the loss of `linear`'s output for `x`, a tile at a time as [`Linear::cross_entropy`] does.
    pub fn of_linear(&self, cx: &mut Context, linear: &Linear, x: Value, targets: Value) -> Result<()> {
        cx.session.store.parameters.check_owns([linear.weight])?;
        let scoring = self.scoring(cx, cx.session.store.parameters[linear.weight].dims[0])?;
        linear.score(cx, x, targets, scoring)
    }

    fn scoring(&self, cx: &Context, classes: usize) -> Result<Scoring> {
        let Self { ignore, smoothing, .. } = *self;
        require!((0.0..=1.0).contains(&smoothing), "label smoothing must be from 0 to 1, not {smoothing}");
        let Some(weights) = &self.weights else { return Ok(Scoring { ignore, smoothing, weights: None }) };
        let given = weights.len();
        require!(given == classes, "there are {classes} classes, but {given} class weights");
        for (class, weight) in weights.iter().enumerate() {
            require!(*weight >= 0.0 && weight.is_finite(), "class {class} cannot have a weight of {weight}");
        }
        let array = cx.backend.empty(&[classes], DType::F32)?;
        if !cx.backend.is_sizing() {
            array.store(&Tensor::new(&weights[..], &Device::Cpu)?)?;
        }
        let sum = weights.iter().copied().map(f64::from).sum::<f64>() as f32;
        let weights = ClassWeights { on_host: weights.clone(), on_device: array, sum };
        Ok(Scoring { ignore, smoothing, weights: Some(weights) })
    }
}
