//! BERT (Devlin, Chang, Lee and Toutanova, 2018) and DistilBERT (Sanh, Debut, Chaumond and Wolf, 2019), with
//! Transformers' classifiers and under its names.

use ckpt_train::layers::{Embedding, Learned};
use ckpt_train::{Block, Context, Error, Model, Parameters, Result, Value};

use super::encoder::Encoder;
use super::head::Classifier;

/// What Transformers calls the parts. Those of a layer follow its number.
struct Names {
    embeddings: &'static str,
    layers: &'static str,
    attention: [&'static str; 4],
    attention_norm: &'static str,
    feed_forward: [&'static str; 2],
    feed_forward_norm: &'static str,
    feed_forward_block: &'static str,
    pooler: &'static str,
}

const BERT: Names = Names {
    embeddings: "bert.embeddings",
    layers: "bert.encoder.layer",
    attention: [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
    ],
    attention_norm: "attention.output.LayerNorm",
    feed_forward: ["intermediate.dense", "output.dense"],
    feed_forward_norm: "output.LayerNorm",
    feed_forward_block: "output",
    pooler: "bert.pooler.dense",
};

const DISTILBERT: Names = Names {
    embeddings: "distilbert.embeddings",
    layers: "distilbert.transformer.layer",
    attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"],
    attention_norm: "sa_layer_norm",
    feed_forward: ["ffn.lin1", "ffn.lin2"],
    feed_forward_norm: "output_layer_norm",
    feed_forward_block: "ffn",
    pooler: "pre_classifier",
};

/// A classifier of texts: Transformers' `BertForSequenceClassification` or DistilBERT's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Bert {
    /// The sizes of its layers.
    pub encoder: Encoder,
    /// How many token ids there are.
    pub vocab: usize,
    /// The most tokens in a text.
    pub positions: usize,
    /// How many types of token BERT has vectors for. Every token here is of the first. DistilBERT has none.
    pub token_types: usize,
    /// The id whose vector does not train.
    pub padding: Option<u32>,
    /// The classifier's outputs.
    pub classes: usize,
    /// Of the classifier's input.
    pub classifier_dropout: f32,
    is_distilled: bool,
}

impl Bert {
    /// BERT with the sizes of `bert-base-uncased`.
    pub fn base(classes: usize) -> Self {
        Self {
            encoder: Encoder { dropout: 0.1, attention_dropout: 0.1, ..Encoder::BASE },
            vocab: 30_522,
            positions: 512,
            token_types: 2,
            padding: Some(0),
            classes,
            classifier_dropout: 0.1,
            is_distilled: false,
        }
    }

    /// DistilBERT with the sizes of `distilbert-base-uncased`.
    pub fn distilled(classes: usize) -> Self {
        let base = Self::base(classes);
        let encoder = Encoder { layers: 6, ..base.encoder };
        Self { encoder, token_types: 0, classifier_dropout: 0.2, is_distilled: true, ..base }
    }

    /// For training. The inputs are u32: `ids` and `mask`, `[B,T]` with a 0 in `mask` for padding, and `labels`, `[B]`.
    pub fn model(&self) -> Result<Model> {
        Ok(self.classifier()?.with_loss()?.micro_batches(0))
    }

    /// For prediction: from `ids` and `mask` to `logits`, `[B, classes]`.
    pub fn predictor(&self) -> Result<Model> {
        self.classifier()?.with_logits()
    }

    fn names(&self) -> &'static Names {
        if self.is_distilled { &DISTILBERT } else { &BERT }
    }

    fn classifier(&self) -> Result<Classifier> {
        let Self { encoder, classes, classifier_dropout, is_distilled, .. } = *self;
        let mut parameters = Parameters::new();
        let p = &mut parameters;
        let blocks = encoder.blocks(p, |p| self.embeddings(p), |p, layer| self.layer(p, layer))?;
        let pooler = encoder.linear(p, self.names().pooler, [encoder.hidden; 2])?;
        let output = encoder.linear(p, "classifier", [encoder.hidden, classes])?;
        let features = Box::new(move |cx: &mut Context, x: Value| {
            let first = cx.select(x, 1, 0)?;
            let pooled = pooler.forward(cx, first)?;
            let pooled = if is_distilled { cx.relu(pooled) } else { cx.tanh(pooled) }?;
            cx.dropout(pooled, classifier_dropout)
        });
        Ok(Classifier { parameters, inputs: &["ids", "mask"], blocks, name: "classifier", features, output })
    }

    fn embeddings(&self, p: &mut Parameters) -> Result<Block> {
        let Self { encoder, vocab, positions: most, token_types, padding, .. } = *self;
        let block = self.names().embeddings;
        let words = Embedding::new(p, &format!("{block}.word_embeddings"), vocab, encoder.hidden, padding)?;
        p.start_normal(&format!("{block}.word_embeddings.weight"), encoder.deviation)?;
        let mut table = |name: &str, rows: usize| {
            let name = format!("{block}.{name}.weight");
            let table = Learned::new(p, &name, &[rows, encoder.hidden])?;
            p.start_normal(&name, encoder.deviation).map(|()| table)
        };
        let positions = table("position_embeddings", most)?;
        let types = (token_types > 0).then(|| table("token_type_embeddings", token_types)).transpose()?;
        let norm = encoder.norm(p, &format!("{block}.LayerNorm"))?;

        Ok(Block::new(block, ["ids"], ["x"], move |cx, [ids]| {
            let length = match *ids.dims() {
                [_, length] if length <= most => Ok(length),
                _ => Err(Error::Model(format!("BERT takes [B,T] ids with T up to {most}, not {ids:?}"))),
            }?;
            let places = positions.forward(cx)?;
            let mut places = cx.narrow(places, 0..length)?;
            if let Some(types) = types {
                let types = types.forward(cx)?;
                let first_type = cx.narrow(types, 0..1)?;
                places = cx.broadcast_add(places, first_type)?;
            }
            let x = words.forward(cx, ids)?;
            let x = cx.broadcast_add(x, places)?;
            let x = norm.forward(cx, x)?;
            Ok([cx.dropout(x, encoder.dropout)?])
        }))
    }

    /// Its attention and its feed-forward part are separate blocks, so that the planner can hold one at a time.
    fn layer(&self, p: &mut Parameters, layer: usize) -> Result<[Block; 2]> {
        let encoder = &self.encoder;
        let names = self.names();
        let name = |part: &str| format!("{}.{layer}.{part}", names.layers);

        let attention = encoder.self_attention(p, names.attention.map(name), true, layer)?;
        let norm = encoder.norm(p, &name(names.attention_norm))?;
        let dropout = if self.is_distilled { 0.0 } else { encoder.dropout };
        let first = Block::new(name("attention"), ["x", "mask"], ["x"], move |cx, [x, mask]| {
            let change = attention.forward(cx, x.clone(), Some(mask))?;
            let change = cx.dropout(change, dropout)?;
            let x = attention.outputs(cx, x)?;
            let sum = cx.add(change, x)?;
            Ok([norm.forward(cx, sum)?])
        });

        let feed_forward = encoder.feed_forward(p, names.feed_forward.map(name))?;
        let norm = encoder.norm(p, &name(names.feed_forward_norm))?;
        let second = Block::new(name(names.feed_forward_block), ["x"], ["x"], move |cx, [x]| {
            let change = feed_forward.forward(cx, x.clone())?;
            let sum = cx.add(change, x)?;
            Ok([norm.forward(cx, sum)?])
        });
        Ok([first, second])
    }
}
