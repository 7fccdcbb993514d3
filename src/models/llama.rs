//! The decoder-only transformer of Llama and Qwen2, under Transformers' names.
//!
//! A layer's attention and its feed-forward part are separate blocks, so that the planner can hold
//! the activations of one at a time.

use ckpt_train::layers::{Embedding, Linear, RmsNorm, Rotary};
use ckpt_train::{Block, Context, Model, Parameters, Result, Value};

use super::NO_TARGET;
use super::encoder::normal_linear;

const EMBEDDING: &str = "model.embed_tokens";
const EMBEDDING_WEIGHT: &str = "model.embed_tokens.weight";

/// The model's sizes.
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
    /// Of the rotary embedding. A head is twice as wide.
    pub frequencies: Vec<f32>,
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

#[derive(Clone)]
struct Attention {
    norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    rotary: Rotary,
    head_width: usize,
}

impl Attention {
    /// The next `x`, `[B,T,H]`, and the keys and values so far. Those of a single text's `past` come first.
    fn forward(&self, cx: &mut Context, x: Value, past: Option<[Value; 2]>) -> Result<[Value; 3]> {
        let first = past.as_ref().map_or(0, |[keys, _]| keys.dims()[1]);
        let normed = self.norm.forward(cx, x.clone())?;
        let queries = self.query.forward(cx, normed.clone())?;
        let queries = self.rotary.forward(cx, queries, first)?;
        let keys = self.key.forward(cx, normed.clone())?;
        let mut keys = self.rotary.forward(cx, keys, first)?;
        let mut values = self.value.forward(cx, normed)?;
        if let Some([past_keys, past_values]) = past {
            keys = append(cx, past_keys, keys)?;
            values = append(cx, past_values, values)?;
        }
        let mixed = cx.causal_attention(queries, keys.clone(), values.clone(), self.head_width)?;
        let change = self.output.forward(cx, mixed)?;
        Ok([cx.add(change, x)?, keys, values])
    }
}

/// `[1,S,W]` and `[1,T,W]` to `[1,S+T,W]`.
fn append(cx: &mut Context, past: Value, new: Value) -> Result<Value> {
    let rows = [cx.unstack(past)?, cx.unstack(new)?].concat();
    let whole = cx.concat(rows)?;
    cx.stack(vec![whole])
}

#[derive(Clone, Copy)]
struct FeedForward {
    norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl FeedForward {
    fn block(self, name: String) -> Block {
        Block::new(name, ["x"], ["x"], move |cx, [x]| {
            let normed = self.norm.forward(cx, x.clone())?;
            let gate = self.gate.forward(cx, normed.clone())?;
            let up = self.up.forward(cx, normed)?;
            let gated = cx.silu_gate(gate, up)?;
            let change = self.down.forward(cx, gated)?;
            Ok([cx.add(change, x)?])
        })
    }
}

/// The chain up to the last layer's output `x`, and what comes after it.
struct Trunk {
    parameters: Parameters,
    blocks: Vec<Block>,
    norm: RmsNorm,
    output: Linear,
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
            epsilon: 1e-6,
            tied: false,
            biases: Biases::default(),
            padding: None,
            deviation: 0.02,
        }
    }

    fn linear(&self, p: &mut Parameters, name: &str, sizes: [usize; 2], bias: bool) -> Result<Linear> {
        normal_linear(p, name, sizes, bias, self.deviation)
    }

    /// The width of a token's keys in one layer, and of its values.
    pub fn key_width(&self) -> usize {
        self.key_heads * 2 * self.frequencies.len()
    }

    /// `attend` makes a layer's first block, from its number, its name and its weights.
    fn trunk(&self, attend: impl Fn(usize, String, Attention) -> Block) -> Result<Trunk> {
        let Self { vocab, hidden, intermediate, epsilon, biases, .. } = *self;
        let head_width = 2 * self.frequencies.len();
        let width = self.heads * head_width;
        let rotary = Rotary::new(&self.frequencies)?;
        let mut parameters = Parameters::new();
        let p = &mut parameters;
        let embedding = Embedding::new(p, EMBEDDING, vocab, hidden, self.padding)?;
        p.start_normal(EMBEDDING_WEIGHT, self.deviation)?;
        let mut blocks =
            vec![Block::new(EMBEDDING, ["ids"], ["x"], move |cx, [ids]| Ok([embedding.forward(cx, ids)?]))];
        for layer in 0..self.layers {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let attention = Attention {
                norm: RmsNorm::new(p, &name("input_layernorm"), hidden, epsilon)?,
                query: self.linear(p, &name("self_attn.q_proj"), [hidden, width], biases.heads)?,
                key: self.linear(p, &name("self_attn.k_proj"), [hidden, self.key_width()], biases.heads)?,
                value: self.linear(p, &name("self_attn.v_proj"), [hidden, self.key_width()], biases.heads)?,
                output: self.linear(
                    p,
                    &name("self_attn.o_proj"),
                    [width, hidden],
                    biases.attention_output,
                )?,
                rotary: rotary.clone(),
                head_width,
            };
            let feed_forward = FeedForward {
                norm: RmsNorm::new(p, &name("post_attention_layernorm"), hidden, epsilon)?,
                gate: self.linear(p, &name("mlp.gate_proj"), [hidden, intermediate], biases.feed_forward)?,
                up: self.linear(p, &name("mlp.up_proj"), [hidden, intermediate], biases.feed_forward)?,
                down: self.linear(p, &name("mlp.down_proj"), [intermediate, hidden], biases.feed_forward)?,
            };
            blocks.extend([attend(layer, name("self_attn"), attention), feed_forward.block(name("mlp"))]);
        }
        let norm = RmsNorm::new(p, "model.norm", hidden, epsilon)?;
        let output = self.linear(p, if self.tied { EMBEDDING } else { "lm_head" }, [hidden, vocab], false)?;
        Ok(Trunk { parameters, blocks, norm, output })
    }

    /// For training. The inputs are `[B,T]` ids, and the id after each or [`NO_TARGET`].
    pub fn model(&self) -> Result<Model> {
        let Trunk { parameters, mut blocks, norm, output } = self.trunk(|_, name, attention| {
            Block::new(name, ["x"], ["x"], move |cx, [x]| attention.forward(cx, x, None).map(|[x, ..]| [x]))
        })?;
        blocks.push(Block::new("lm_head", ["x", "targets"], [], move |cx, [x, targets]| {
            let x = norm.forward(cx, x)?;
            output.cross_entropy(cx, x, targets, Some(NO_TARGET)).map(|()| [])
        }));
        Ok(Model::new(parameters, ["ids", "targets"], blocks)?.micro_batches(0))
    }

    /// For prediction: from one text's new `ids`, `[1,T]`, to `keys.N` and `values.N` of each layer N, and the last
    /// id's `logits`. With a `past`, the keys and values of the text so far follow `ids` as inputs, in that order.
    pub fn predictor(&self, past: bool) -> Result<Model> {
        let memory = |layer| ["keys", "values"].map(|kind| format!("{kind}.{layer}"));
        let Trunk { parameters, mut blocks, norm, output } = self.trunk(|layer, name, attention| {
            let names = [&["x".into()][..], &memory(layer)].concat();
            Block::variadic(name, &names[..if past { 3 } else { 1 }], &names, move |cx, mut inputs| {
                attention.forward(cx, inputs.remove(0), inputs.try_into().ok()).map(Vec::from)
            })
        })?;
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
