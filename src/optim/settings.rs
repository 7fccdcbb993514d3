//! An update rule's settings, and the coefficients that they give each step.

use crate::ops::Rule;
use crate::{Decay, Error, OptimizerKind, OptimizerState, Result};

impl OptimizerKind {
    /// Whether [`Optimizer::momentum`] applies to it.
    pub fn takes_momentum(self) -> bool {
        matches!(self, Self::Sgd | Self::RmsProp)
    }
}

/// An update rule with its settings. Each starts from PyTorch's defaults.
///
/// ```
/// # use ckpt_train::{Decay, Optimizer, OptimizerKind};
/// let optimizer = Optimizer::new(OptimizerKind::AdamW).learning_rate(3e-4).decay(Decay::Cosine, 1000);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Optimizer {
    kind: OptimizerKind,
    learning_rate: f64,
    momentum: f64,
    weight_decay: f64,
    betas: [f64; 2],
    alpha: f64,
    epsilon: f64,
    clip_norm: Option<f64>,
    decay: (Decay, u64),
    warmup_steps: u64,
    pub(crate) state: OptimizerState,
}

impl Optimizer {
    /// The rule with its default settings.
    pub fn new(kind: OptimizerKind) -> Self {
        Self {
            kind,
            learning_rate: if kind == OptimizerKind::RmsProp { 1e-2 } else { 1e-3 },
            momentum: 0.0,
            weight_decay: if kind == OptimizerKind::AdamW { 1e-2 } else { 0.0 },
            betas: [0.9, 0.999],
            alpha: 0.99,
            epsilon: 1e-8,
            clip_norm: None,
            decay: (Decay::Constant, 0),
            warmup_steps: 0,
            state: OptimizerState::F32,
        }
    }

    /// The rate at the top of its schedule.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// For SGD and RMSprop.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Applies to every trained parameter, but those of a [`ParameterGroup`](crate::ParameterGroup) with its own.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// For Adam and AdamW.
    pub fn betas(self, betas: [f64; 2]) -> Self {
        Self { betas, ..self }
    }

    /// RMSprop's smoothing constant.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Added to the denominator, in all but SGD.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Scales the gradients down when the norm of them all is above `norm`.
    pub fn clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(norm), ..self }
    }

    /// Lowers the rate to zero at `steps` updates, those of the warm-up included.
    pub fn decay(self, decay: Decay, steps: u64) -> Self {
        Self { decay: (decay, steps), ..self }
    }

    /// Raises the rate evenly, from `1 / steps` of it, over the first `steps` updates.
    pub fn warmup_steps(self, steps: u64) -> Self {
        Self { warmup_steps: steps, ..self }
    }

    /// How the moments are held. 8 bits take about a quarter of the memory, and change the result a little.
    pub fn state(self, state: OptimizerState) -> Self {
        Self { state, ..self }
    }

    /// Whether it has a first moment, and a second.
    pub fn has_moments(&self) -> [bool; 2] {
        let adam = matches!(self.kind, OptimizerKind::Adam | OptimizerKind::AdamW);
        [adam || (self.kind.takes_momentum() && self.momentum != 0.0), self.kind != OptimizerKind::Sgd]
    }

    /// The rate at the top of its schedule.
    pub fn top_rate(&self) -> f64 {
        self.learning_rate
    }

    /// With no warm-up and no decay.
    pub(super) fn at_fixed_rate(self, rate: f64) -> Self {
        self.learning_rate(rate).warmup_steps(0).decay(Decay::Constant, 0)
    }

    pub(crate) fn kind(&self) -> OptimizerKind {
        self.kind
    }

    pub(crate) fn check(&self) -> Result<()> {
        let open = 0.0..f64::from(f32::MAX);
        let unit = 0.0..1.0;
        let settings = [
            ("learning rate", self.learning_rate, &open),
            ("momentum", self.momentum, &open),
            ("weight decay", self.weight_decay, &open),
            ("epsilon", self.epsilon, &open),
            ("clipping norm", self.clip_norm.unwrap_or(0.0), &open),
            ("alpha", self.alpha, &open),
            ("first beta", self.betas[0], &unit),
            ("second beta", self.betas[1], &unit),
        ];
        match settings.iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => Err(Error::Input(format!(
                "the {name} must be at least 0 and below {:e}, not {value}",
                range.end
            ))),
            None => Ok(()),
        }
    }

    /// The rate of the update that follows `updates` others.
    pub(crate) fn rate(&self, updates: u64) -> f64 {
        if updates < self.warmup_steps {
            return self.learning_rate * (updates + 1) as f64 / self.warmup_steps as f64;
        }
        let length = self.decay.1.saturating_sub(self.warmup_steps).max(1);
        let progress = ((updates - self.warmup_steps) as f64 / length as f64).min(1.0);
        self.learning_rate
            * match self.decay.0 {
                Decay::Constant => 1.0,
                Decay::Cosine => (1.0 + (std::f64::consts::PI * progress).cos()) / 2.0,
                Decay::Linear => 1.0 - progress,
            }
    }

    /// The update that follows `updates` others, for gradients that are `loss_scale` times too large
    /// and whose true norm is `norm`.
    pub(crate) fn rule(&self, updates: u64, loss_scale: f32, norm: f64) -> Rule {
        let clip = self.clip_norm.map_or(1.0, |most| (most / (norm + 1e-6)).min(1.0));
        let rate = self.rate(updates);
        let decoupled = self.kind == OptimizerKind::AdamW;
        let [first_keep, first_gain, second_keep, first_bias, second_bias] = match self.kind {
            OptimizerKind::Sgd | OptimizerKind::RmsProp => [self.momentum, 1.0, self.alpha, 1.0, 1.0],
            OptimizerKind::Adam | OptimizerKind::AdamW => {
                let [first_bias, second_bias] = self.betas.map(|beta| 1.0 - beta.powf((updates + 1) as f64));
                [self.betas[0], 1.0 - self.betas[0], self.betas[1], first_bias, second_bias]
            }
        };
        Rule {
            scale: (clip / f64::from(loss_scale)) as f32,
            l2: if decoupled { 0.0 } else { self.weight_decay as f32 },
            second_keep: second_keep as f32,
            second_gain: (1.0 - second_keep) as f32,
            root_scale: second_bias.sqrt().recip() as f32,
            epsilon: self.epsilon as f32,
            first_keep: first_keep as f32,
            first_gain: first_gain as f32,
            shrink: if decoupled { (1.0 - rate * self.weight_decay) as f32 } else { 1.0 },
            rate: (rate / first_bias) as f32,
            divide_first: self.kind == OptimizerKind::RmsProp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_warms_up_and_then_decays() {
        let rates = |decay| {
            let optimizer =
                Optimizer::new(OptimizerKind::Sgd).learning_rate(8.0).warmup_steps(2).decay(decay, 6);
            [0, 1, 2, 4, 5, 9].map(|updates| (optimizer.rate(updates) * 100.0).round() / 100.0)
        };
        assert_eq!(rates(Decay::Constant), [4.0, 8.0, 8.0, 8.0, 8.0, 8.0]);
        assert_eq!(rates(Decay::Linear), [4.0, 8.0, 8.0, 4.0, 2.0, 0.0]);
        assert_eq!(rates(Decay::Cosine), [4.0, 8.0, 8.0, 4.0, 1.17, 0.0]);
    }

    #[test]
    fn a_setting_out_of_range_is_named() {
        let message = Optimizer::new(OptimizerKind::Adam).betas([0.9, 1.0]).check().unwrap_err().to_string();
        assert!(message.contains("second beta") && message.ends_with("not 1"), "{message}");
    }
}
