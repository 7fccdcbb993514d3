//! Qwen3.5's linear attention, which takes the place of self-attention in most of its layers.

use ckpt_train::layers::{GatedDeltaRule, Linear, RmsNorm};
use ckpt_train::{Block, Context, Parameters, Result, Value};

use super::encoder::normal_linear;

/// The layers whose attention is a [`GatedDeltaRule`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delta {
    /// For each layer, whether it is one of them.
    pub layers: Vec<bool>,
    /// How many key heads they have, and the width of one.
    pub keys: [usize; 2],
    /// The same of their value heads.
    pub values: [usize; 2],
    /// How many tokens their convolution reaches over.
    pub taps: usize,
}

impl Delta {
    /// From each of its fields.
    pub fn new(layers: Vec<bool>, keys: [usize; 2], values: [usize; 2], taps: usize) -> Self {
        Self { layers, keys, values, taps }
    }

    /// How many of the first so many `layers` are among them.
    pub(super) fn count_among(&self, layers: usize) -> usize {
        self.layers.iter().take(layers).filter(|&&is_one| is_one).count()
    }

    /// How many elements one of them remembers of a text.
    pub(super) fn state_len(&self) -> usize {
        // Sizes that the rule refuses are reported when the model is built.
        self.rule(&mut Parameters::new(), "").map_or(0, |rule| rule.state_len())
    }

    fn rule(&self, p: &mut Parameters, name: &str) -> Result<GatedDeltaRule> {
        GatedDeltaRule::new(p, name, self.keys, self.values, self.taps)
    }

    /// The layer called `name`, behind `norm`, for tokens of the width `hidden`.
    pub(super) fn attention(
        &self,
        p: &mut Parameters,
        (name, norm): (&str, RmsNorm),
        hidden: usize,
        [epsilon, deviation]: [f32; 2],
    ) -> Result<LinearAttention> {
        let rule = self.rule(p, name)?;
        p.start_normal(&format!("{name}.conv1d.weight"), deviation)?;
        let [heads, head_width] = self.values;
        let head_norm = RmsNorm::new(p, &format!("{name}.norm"), head_width, epsilon)?;
        let [key_width, width] = [self.keys[0] * self.keys[1], heads * head_width];
        let mut linear =
            |part: &str, sizes| normal_linear(p, &format!("{name}.{part}"), sizes, false, deviation);
        Ok(LinearAttention {
            inputs: [
                linear("in_proj_qkv", [hidden, 2 * key_width + width])?,
                linear("in_proj_a", [hidden, heads])?,
                linear("in_proj_b", [hidden, heads])?,
            ],
            gate: linear("in_proj_z", [hidden, width])?,
            output: linear("out_proj", [width, hidden])?,
            norm,
            rule,
            head_norm,
            head_width,
        })
    }
}

/// A layer's block, for rows that are each one text.
pub(super) fn recall_in_rows(_: usize, name: String, weights: LinearAttention) -> Block {
    Block::new(name, ["x"], ["x"], move |cx, [x]| {
        Ok([weights.forward(cx, x, |cx, rule, inputs| rule.forward(cx, inputs, None))?])
    })
}

/// The same, for rows of several texts.
pub(super) fn recall_in_sequences(_: usize, name: String, weights: LinearAttention) -> Block {
    Block::new(name, ["x", "sequences"], ["x"], move |cx, [x, sequences]| {
        cx.skip_tokens(&sequences, 0)?;
        Ok([weights.forward(cx, x, |cx, rule, inputs| rule.forward(cx, inputs, Some(sequences)))?])
    })
}

#[derive(Clone, Copy)]
pub(super) struct LinearAttention {
    norm: RmsNorm,
    /// They make the rule's three inputs.
    inputs: [Linear; 3],
    rule: GatedDeltaRule,
    head_norm: RmsNorm,
    head_width: usize,
    gate: Linear,
    output: Linear,
}

impl LinearAttention {
    /// The next `x`. `recall` runs the rule on its inputs.
    pub(super) fn forward(
        self,
        cx: &mut Context,
        x: Value,
        recall: impl FnOnce(&mut Context, GatedDeltaRule, [Value; 3]) -> Result<Value>,
    ) -> Result<Value> {
        let inputs = cx.in_tiles([x.clone()], move |cx, [x]| self.project(cx, x))?;
        let recalled = recall(cx, self.rule, inputs)?;
        cx.finish_in_tiles([x, recalled], move |cx, [x, recalled]| self.finish(cx, x, recalled))
    }

    fn project(self, cx: &mut Context, x: Value) -> Result<[Value; 3]> {
        let normed = self.norm.forward(cx, x)?;
        let [heads, a, b] = self.inputs.map(|layer| layer.forward(cx, normed.clone()));
        Ok([heads?, a?, b?])
    }

    /// It normalises `x` a second time, so that the gate need not be held through the rule.
    fn finish(self, cx: &mut Context, x: Value, recalled: Value) -> Result<Value> {
        let dims = recalled.dims().to_vec();
        let heads =
            cx.reshape(recalled, &[dims.iter().product::<usize>() / self.head_width, self.head_width])?;
        let heads = self.head_norm.forward(cx, heads)?;
        let heads = cx.reshape(heads, &dims)?;
        let normed = self.norm.forward(cx, x.clone())?;
        let gate = self.gate.forward(cx, normed)?;
        let gated = cx.silu_gate(gate, heads)?;
        self.output.finish(cx, gated, x)
    }
}
