//! The decoder-only transformer of Llama, Qwen2, Qwen3, Qwen3.5, Mistral and Gemma 3, under Transformers' names.
//!
//! A layer's attention and its feed-forward part are separate blocks, so that the planner can hold
//! the activations of one at a time.

use ckpt_train::layers::{Attention, Embedding, Linear, RmsNorm, Rotary};
use ckpt_train::{Block, Error, Model, Parameters, Result};

use super::NO_TARGET;
use super::decoder::{FeedForward, Reach, SelfAttention};
pub use super::delta::Delta;
use super::delta::{LinearAttention, recall_in_rows, recall_in_sequences};
use super::encoder::normal_linear;

const EMBEDDING: &str = "model.embed_tokens";
const EMBEDDING_WEIGHT: &str = "model.embed_tokens.weight";

/// The model's sizes, and the ways in which other families differ from a Llama.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Llama {
    /// How many token ids there are.
    pub vocab: usize,
    /// The width of a token's vector.
    pub hidden: usize,
    /// The width inside a feed-forward part.
    pub intermediate: usize,
    /// Each is an attention and a feed-forward part.
    pub layers: usize,
    /// Of the queries.
    pub heads: usize,
    /// Of the keys and the values. Each serves an equal share of `heads`.
    pub key_heads: usize,
    /// Of the rotary embedding. It turns two elements of a head by each.
    pub frequencies: Vec<f32>,
    /// How many more elements a head has. Qwen3.5 turns only a quarter.
    pub unturned: usize,
    /// What the turned elements are multiplied by: YaRN's attention factor.
    pub rotary_gain: f32,
    /// Of the RMS norms.
    pub epsilon: f32,
    /// Whether the output layer's weight is the embedding.
    pub tied: bool,
    /// Qwen2 has some.
    pub biases: Biases,
    /// The id whose vector the embedding does not train.
    pub padding: Option<u32>,
    /// Of the first weights, if none are loaded.
    pub deviation: f32,
    /// Mistral and Gemma 3 have such layers.
    pub sliding: Option<Sliding>,
    /// Qwen3.5 has such layers.
    pub delta: Option<Delta>,
    /// Whether self-attention's result is multiplied by a gate, which `q_proj` makes too, as in Qwen3.5.
    pub gated_attention: bool,
    /// What attention's scores are multiplied by, if not by one over the root of a head's width.
    pub score_scale: Option<f32>,
    /// Whether each head's queries and keys are normalised, as in Qwen3 and Gemma 3.
    pub head_norms: bool,
    /// Whether each half of a layer ends in a norm too. This and the next three are true of Gemma 3.
    pub output_norms: bool,
    /// Whether a norm's weight is its distance from one.
    pub zero_centred_norms: bool,
    /// Whether the embedding is multiplied by the root of `hidden`.
    pub scaled_embedding: bool,
    /// Whether the gate is GELU's approximation by tanh, and not SiLU.
    pub gelu_gate: bool,
}

/// Which products have a bias.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Biases {
    /// Those that make queries, keys and values.
    pub heads: bool,
    /// The one after the attention.
    pub attention_output: bool,
    /// The three of a feed-forward part.
    pub feed_forward: bool,
}

/// The layers in which a token sees only the last few.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sliding {
    /// How many tokens it sees, with itself.
    pub window: usize,
    /// For each layer, whether it is one of them.
    pub layers: Vec<bool>,
    /// Of their rotary embedding. There are as many as the other layers have.
    pub frequencies: Vec<f32>,
    /// As [`Llama::rotary_gain`], for them.
    pub rotary_gain: f32,
}

impl Sliding {
    /// With a gain of one.
    pub fn new(window: usize, layers: Vec<bool>, frequencies: Vec<f32>) -> Self {
        Self { window, layers, frequencies, rotary_gain: 1.0 }
    }
}

type MakeBlock<'a, Weights> = &'a dyn Fn(usize, String, Weights) -> Block;

pub(super) fn feed_all(_: usize, name: String, feed_forward: FeedForward) -> Block {
    Block::new(name, ["x"], ["x"], move |cx, [x]| Ok([feed_forward.forward(cx, x)?]))
}

/// The chain up to the last layer's output `x`, and what comes after it.
pub(super) struct Trunk {
    pub parameters: Parameters,
    pub blocks: Vec<Block>,
    pub norm: RmsNorm,
    pub output: Linear,
}

impl Trunk {
    fn with_loss(self, inputs: &[&str]) -> Result<Model> {
        let Self { parameters, mut blocks, norm, output } = self;
        blocks.push(Block::new("lm_head", ["x", "targets"], [], move |cx, [x, targets]| {
            let x = norm.forward(cx, x)?;
            output.cross_entropy(cx, x, targets, Some(NO_TARGET)).map(|()| [])
        }));
        Ok(Model::new(parameters, inputs.iter().copied(), blocks)?.micro_batches(0))
    }
}

impl Llama {
    /// Untied and with no biases, with a key head for each of `heads`, feed-forward parts four times as wide as
    /// `hidden`, and a rotary embedding whose base is 10,000.
    pub fn new(vocab: usize, hidden: usize, heads: usize, layers: usize) -> Self {
        let pairs = hidden.checked_div(heads).unwrap_or(0) / 2;
        Self {
            vocab,
            hidden,
            intermediate: 4 * hidden,
            layers,
            heads,
            key_heads: heads,
            frequencies: (0..pairs).map(|pair| 1e4_f64.powf(-(pair as f64) / pairs as f64) as f32).collect(),
            unturned: 0,
            rotary_gain: 1.0,
            epsilon: 1e-6,
            tied: false,
            biases: Biases::default(),
            padding: None,
            deviation: 0.02,
            sliding: None,
            delta: None,
            gated_attention: false,
            score_scale: None,
            head_norms: false,
            output_norms: false,
            zero_centred_norms: false,
            scaled_embedding: false,
            gelu_gate: false,
        }
    }

    /// The width of a head of self-attention.
    pub fn head_width(&self) -> usize {
        2 * self.frequencies.len() + self.unturned
    }

    /// The width of a token's keys in one layer, and of its values.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.head_width()
    }

    fn linear(&self, p: &mut Parameters, name: &str, sizes: [usize; 2], bias: bool) -> Result<Linear> {
        normal_linear(p, name, sizes, bias, self.deviation)
    }

    fn norm(&self, p: &mut Parameters, name: &str, width: usize) -> Result<RmsNorm> {
        let declare = if self.zero_centred_norms { RmsNorm::zero_centred } else { RmsNorm::new };
        declare(p, name, width, self.epsilon)
    }

    fn output_norm(&self, p: &mut Parameters, name: &str) -> Result<Option<RmsNorm>> {
        if self.output_norms { self.norm(p, name, self.hidden).map(Some) } else { Ok(None) }
    }

    pub(super) fn sliding_in(&self, layer: usize) -> Option<&Sliding> {
        self.sliding.as_ref().filter(|sliding| sliding.layers.get(layer) == Some(&true))
    }

    fn rotary_in(&self, layer: usize) -> Result<Rotary> {
        let usual = (&self.frequencies, self.rotary_gain);
        let (frequencies, gain) =
            self.sliding_in(layer).map_or(usual, |own| (&own.frequencies, own.rotary_gain));
        Rotary::new(frequencies)?.gain(gain).in_heads_of(self.head_width())
    }

    fn attention(&self, p: &mut Parameters, layer: usize) -> Result<SelfAttention> {
        let Self { hidden, biases, .. } = *self;
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let head_width = self.head_width();
        let width = self.heads * head_width;
        let with_gate = if self.gated_attention { 2 * width } else { width };
        let sliding = self.sliding_in(layer);
        let mut attention = Attention::new(head_width).causal();
        if let Some(sliding) = sliding {
            attention = attention.window(sliding.window);
        }
        if let Some(scale) = self.score_scale {
            attention = attention.scale(scale);
        }
        let head_norm = |p: &mut Parameters, part| self.norm(p, &name(part), head_width);
        Ok(SelfAttention {
            rotary: self.rotary_in(layer)?,
            norm: self.norm(p, &name("input_layernorm"), hidden)?,
            query: self.linear(p, &name("self_attn.q_proj"), [hidden, with_gate], biases.heads)?,
            key: self.linear(p, &name("self_attn.k_proj"), [hidden, self.key_width()], biases.heads)?,
            value: self.linear(p, &name("self_attn.v_proj"), [hidden, self.key_width()], biases.heads)?,
            output: self.linear(p, &name("self_attn.o_proj"), [width, hidden], biases.attention_output)?,
            head_norms: match self.head_norms {
                true => Some([head_norm(p, "self_attn.q_norm")?, head_norm(p, "self_attn.k_norm")?]),
                false => None,
            },
            output_norm: self.output_norm(p, &name("post_attention_layernorm"))?,
            attention,
            head_width,
            is_gated: self.gated_attention,
        })
    }

    fn feed_forward(&self, p: &mut Parameters, layer: usize) -> Result<FeedForward> {
        let Self { hidden, intermediate, biases, .. } = *self;
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let norm = if self.output_norms { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        Ok(FeedForward {
            norm: self.norm(p, &name(norm), hidden)?,
            gate: self.linear(p, &name("mlp.gate_proj"), [hidden, intermediate], biases.feed_forward)?,
            up: self.linear(p, &name("mlp.up_proj"), [hidden, intermediate], biases.feed_forward)?,
            down: self.linear(p, &name("mlp.down_proj"), [intermediate, hidden], biases.feed_forward)?,
            output_norm: self.output_norm(p, &name("post_feedforward_layernorm"))?,
            uses_gelu: self.gelu_gate,
        })
    }

    /// `attend` makes a layer's first block, from its number, its name and its weights. In a [`Delta`] layer,
    /// `recall` does. `feed` makes its second.
    pub(super) fn trunk(
        &self,
        attend: MakeBlock<SelfAttention>,
        recall: MakeBlock<LinearAttention>,
        feed: MakeBlock<FeedForward>,
    ) -> Result<Trunk> {
        let Self { vocab, hidden, scaled_embedding, .. } = *self;
        let mut parameters = Parameters::new();
        let p = &mut parameters;
        let embedding = Embedding::new(p, EMBEDDING, vocab, hidden, self.padding)?;
        p.start_normal(EMBEDDING_WEIGHT, self.deviation)?;
        let mut blocks = vec![Block::new(EMBEDDING, ["ids"], ["x"], move |cx, [ids]| {
            let x = embedding.forward(cx, ids)?;
            Ok([if scaled_embedding { cx.scale(x, (hidden as f32).sqrt())? } else { x }])
        })];
        for layer in 0..self.layers {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            blocks.push(match self.delta.as_ref().filter(|delta| delta.layers.get(layer) == Some(&true)) {
                Some(delta) => {
                    let (name, norm) = (name("linear_attn"), self.norm(p, &name("input_layernorm"), hidden)?);
                    let weights =
                        delta.attention(p, (&name, norm), hidden, [self.epsilon, self.deviation])?;
                    recall(layer, name, weights)
                }
                None => attend(layer, name("self_attn"), self.attention(p, layer)?),
            });
            blocks.push(feed(layer, name("mlp"), self.feed_forward(p, layer)?));
        }
        let norm = self.norm(p, "model.norm", hidden)?;
        let output = self.linear(p, if self.tied { EMBEDDING } else { "lm_head" }, [hidden, vocab], false)?;
        Ok(Trunk { parameters, blocks, norm, output })
    }

    /// For training. The inputs are `[B,T]` ids, and the id after each or [`NO_TARGET`].
    pub fn model(&self) -> Result<Model> {
        let trunk = self.trunk(
            &|_, name, attention| {
                Block::new(name, ["x"], ["x"], move |cx, [x]| {
                    attention.forward(cx, x, Reach::Row).map(|[x, ..]| [x])
                })
            },
            &recall_in_rows,
            &feed_all,
        )?;
        trunk.with_loss(&["ids", "targets"])
    }

    /// As [`Self::model`], for rows that each hold several texts. A third input numbers them from 1, and is 0 for
    /// padding. No text sees another.
    pub fn packed_model(&self) -> Result<Model> {
        self.packed_trunk()?.with_loss(&["ids", "targets", "sequences"])
    }

    /// For DPO, with the inputs of [`Self::packed_model`] and the `reference` of
    /// [`Context::preference_loss`](ckpt_train::Context::preference_loss). That is what the value `log_likelihoods` is
    /// before training, which [`Trainer::predict`](ckpt_train::Trainer::predict) gives.
    pub fn preference_model(&self, beta: f64) -> Result<Model> {
        let Trunk { parameters, mut blocks, norm, output } = self.packed_trunk()?;
        let sums = "log_likelihoods";
        blocks.push(Block::new(
            "lm_head",
            ["x", "targets", "sequences"],
            [sums],
            move |cx, [x, targets, sequences]| {
                let x = norm.forward(cx, x)?;
                Ok([output.log_likelihoods(cx, x, targets, NO_TARGET, sequences)?])
            },
        ));
        let loss = Block::new(
            "dpo",
            [sums, "reference", "sequences"],
            [],
            move |cx, [sums, reference, sequences]| {
                cx.preference_loss(sums, reference, sequences, beta).map(|()| [])
            },
        );
        blocks.push(loss.keep_f32());
        Ok(Model::new(parameters, ["ids", "targets", "sequences", "reference"], blocks)?.micro_batches(0))
    }

    fn packed_trunk(&self) -> Result<Trunk> {
        self.trunk(
            &|_, name, attention| {
                Block::new(name, ["x", "sequences"], ["x"], move |cx, [x, sequences]| {
                    cx.skip_tokens(&sequences, 0)?;
                    attention.forward(cx, x, Reach::Sequence(sequences)).map(|[x, ..]| [x])
                })
            },
            &recall_in_sequences,
            &|layer, name, feed_forward| {
                let is_last = layer + 1 == self.layers;
                let marks = if is_last { "targets" } else { "sequences" };
                Block::new(name, ["x", marks], ["x"], move |cx, [x, marks]| {
                    match is_last {
                        false => cx.skip_tokens(&marks, 0)?,
                        // A prediction may ask for every token's `x`.
                        true if cx.is_training() => cx.skip_tokens(&marks, NO_TARGET)?,
                        true => {}
                    }
                    Ok([feed_forward.forward(cx, x)?])
                })
            },
        )
    }

    /// For prediction: from one text's new `ids`, `[1,T]`, to `keys.N` and `values.N` of each layer N, and the last
    /// id's `logits`. With a `past`, the keys and values of the text so far follow `ids` as inputs, in that order.
    ///
    /// Each pass copies them. [`Self::generator`] adds to them in place, takes several texts, and takes [`Delta`] layers.
    pub fn predictor(&self, past: bool) -> Result<Model> {
        if self.delta.is_some() {
            return Err(Error::Model(
                "a decoder with linear attention predicts by `Llama::generator`".into(),
            ));
        }
        let memory = |layer| ["keys", "values"].map(|kind| format!("{kind}.{layer}"));
        let Trunk { parameters, mut blocks, norm, output } = self.trunk(
            &|layer, name, attention| {
                let names = [&["x".into()][..], &memory(layer)].concat();
                Block::variadic(name, &names[..if past { 3 } else { 1 }], &names, move |cx, mut inputs| {
                    let x = inputs.remove(0);
                    attention.forward(cx, x, inputs.try_into().map_or(Reach::Row, Reach::Past)).map(Vec::from)
                })
            },
            &recall_in_rows,
            &feed_all,
        )?;
        blocks.push(Block::new("lm_head", ["x"], ["logits"], move |cx, [x]| {
            let steps = x.dims()[1];
            let width = x.dims()[2];
            let last = cx.reshape(x, &[steps, width]).and_then(|x| cx.narrow(x, steps - 1..steps))?;
            Ok([norm.forward(cx, last).and_then(|x| output.forward(cx, x))?])
        }));
        let names: Vec<String> = (0..self.layers).flat_map(memory).collect();
        let names = names.iter().map(String::as_str);
        let inputs = ["ids"].into_iter().chain(names.clone().filter(|_| past));
        Model::new(parameters, inputs, blocks)?.with_outputs(names.chain(["logits"]))
    }
}
