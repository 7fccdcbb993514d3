//! How a cross-entropy scores its logits.

use std::sync::Arc;

use crate::ops::Array;
use crate::ops::cross_entropy::{CrossEntropy, Weighting};
use crate::params::PIECE;
use crate::tape::{Loss, Scorer, Session, Weigh};
use crate::{Context, Result};

/// A cross-entropy's options, on the device.
pub(super) struct Scoring {
    pub ignore: Option<u32>,
    pub smoothing: f32,
    pub weights: Option<ClassWeights>,
}

pub(super) struct ClassWeights {
    pub on_host: Arc<[f32]>,
    pub on_device: Array,
    pub sum: f32,
}

impl Scoring {
    pub(crate) fn plain(ignore: Option<u32>) -> Self {
        Self { ignore, smoothing: 0.0, weights: None }
    }

    /// The loss of these `targets`. As in PyTorch, its mean is over the weights of those that are not ignored.
    pub(crate) fn loss(&self, cx: &mut Context, scorer: Scorer, targets: &Array) -> Result<Loss> {
        let weight = |target: u32| match &self.weights {
            _ if Some(target) == self.ignore => 0.0,
            Some(weights) => weights.on_host.get(target as usize).copied().map_or(0.0, f64::from),
            None => 1.0,
        };
        let weigh: Weigh = &|targets| {
            targets.pieces(PIECE).map(|piece| Ok(piece?.1.read()?.into_iter().map(weight).sum::<f64>())).sum()
        };
        cx.mean_loss(scorer, targets, (self.ignore.is_some() || self.weights.is_some()).then_some(weigh))
    }

    /// Adds to the session's totals. With `gradient`, the logits become that multiple of their gradient.
    pub(crate) fn run(
        &self,
        session: &Session,
        logits: &Array,
        targets: &Array,
        gradient: Option<f32>,
    ) -> Result<()> {
        session.observers.guesses.map_or(Ok(()), |guesses| guesses.add(logits, targets))?;
        let weights = self.weights.as_ref().map(|weights| (&weights.on_device, weights.sum));
        let weighting = Weighting { smoothing: self.smoothing, weights };
        let totals = &session.totals;
        let ignore = self.ignore;
        session.backend.run(CrossEntropy { logits, targets, ignore, weighting, gradient, totals })
    }
}
