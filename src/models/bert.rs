//! BERT (Devlin, Chang, Lee and Toutanova, 2018), DistilBERT (Sanh, Debut, Chaumond and Wolf, 2019) and RoBERTa (Liu
//! and others, 2019), with Transformers' classifiers and under its names. XLM-R is a RoBERTa with a larger vocabulary.

use ckpt_train::layers::{Embedding, Learned};
use ckpt_train::{Block, Context, Error, Model, Parameters, Result, Value};

use super::encoder::Encoder;
use super::head::Classifier;
pub use super::head::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Bert,
    DistilBert,
    Roberta,
}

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
    output: &'static str,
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
    output: "classifier",
};

const ROBERTA: Names = Names {
    embeddings: "roberta.embeddings",
    layers: "roberta.encoder.layer",
    pooler: "classifier.dense",
    output: "classifier.out_proj",
    ..BERT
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
    output: "classifier",
};

/// The vector that a token gets for its type.
#[derive(Clone, Copy)]
enum Types {
    None,
    /// Every token is of the first type.
    First(Learned),
    Own(Embedding),
}

/// A classifier of texts: Transformers' `BertForSequenceClassification`, or DistilBERT's or RoBERTa's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Bert {
    /// The sizes of its layers.
    pub encoder: Encoder,
    /// How many token ids there are.
    pub vocab: usize,
    /// How many positions have a vector. See [`Self::longest`].
    pub positions: usize,
    /// How many types of token have a vector. DistilBERT has none.
    pub token_types: usize,
    /// Whether an example is two texts. The input `types` then follows `mask`, with a 1 for each token of the second.
    pub pairs: bool,
    /// The id whose vector does not train.
    pub padding: Option<u32>,
    /// The classifier's outputs.
    pub classes: usize,
    /// What they stand for.
    pub problem: Problem,
    /// Of the classifier's input.
    pub classifier_dropout: f32,
    family: Family,
}

impl Bert {
    /// BERT with the sizes of `bert-base-uncased`.
    pub fn base(classes: usize) -> Self {
        Self {
            encoder: Encoder { dropout: 0.1, attention_dropout: 0.1, ..Encoder::BASE },
            vocab: 30_522,
            positions: 512,
            token_types: 2,
            pairs: false,
            padding: Some(0),
            classes,
            problem: Problem::SingleLabel,
            classifier_dropout: 0.1,
            family: Family::Bert,
        }
    }

    /// DistilBERT with the sizes of `distilbert-base-uncased`.
    pub fn distilled(classes: usize) -> Self {
        let base = Self::base(classes);
        let encoder = Encoder { layers: 6, ..base.encoder };
        Self { encoder, token_types: 0, classifier_dropout: 0.2, family: Family::DistilBert, ..base }
    }

    /// RoBERTa with the sizes of `roberta-base`.
    pub fn roberta(classes: usize) -> Self {
        let base = Self::base(classes);
        let encoder = Encoder { epsilon: 1e-5, ..base.encoder };
        let family = Family::Roberta;
        Self { encoder, vocab: 50_265, positions: 514, token_types: 1, padding: Some(1), family, ..base }
    }

    /// The most tokens in an example.
    pub fn longest(&self) -> usize {
        self.positions.saturating_sub(self.first_position())
    }

    /// RoBERTa counts from the id after its padding's.
    fn first_position(&self) -> usize {
        self.padding.filter(|_| self.family == Family::Roberta).map_or(0, |id| id as usize + 1)
    }

    /// For training. The inputs are `ids` and `mask`, u32 `[B,T]` with a 0 in `mask` for padding, and the
    /// `labels` of its [`Problem`].
    pub fn model(&self) -> Result<Model> {
        Ok(self.classifier()?.with_loss(self.problem)?.micro_batches(0))
    }

    /// For prediction: from `ids` and `mask` to `logits`, `[B, classes]`.
    pub fn predictor(&self) -> Result<Model> {
        self.classifier()?.with_logits()
    }

    fn names(&self) -> &'static Names {
        match self.family {
            Family::Bert => &BERT,
            Family::DistilBert => &DISTILBERT,
            Family::Roberta => &ROBERTA,
        }
    }

    fn classifier(&self) -> Result<Classifier> {
        let Self { encoder, classes, classifier_dropout, family, .. } = *self;
        let mut parameters = Parameters::new();
        let p = &mut parameters;
        let blocks = encoder.blocks(p, |p| self.embeddings(p), |p, layer| self.layer(p, layer))?;
        let pooler = encoder.linear(p, self.names().pooler, [encoder.hidden; 2])?;
        let output = encoder.linear(p, self.names().output, [encoder.hidden, classes])?;
        let features = Box::new(move |cx: &mut Context, x: Value| {
            let first = cx.select(x, 1, 0)?;
            let first =
                if family == Family::Roberta { cx.dropout(first, classifier_dropout)? } else { first };
            let pooled = pooler.forward(cx, first)?;
            let pooled = if family == Family::DistilBert { cx.relu(pooled) } else { cx.tanh(pooled) }?;
            cx.dropout(pooled, classifier_dropout)
        });
        let inputs: &[&str] = if self.pairs { &["ids", "mask", "types"] } else { &["ids", "mask"] };
        Ok(Classifier { parameters, inputs, blocks, name: "classifier", features, output })
    }

    fn embeddings(&self, p: &mut Parameters) -> Result<Block> {
        let Self { encoder, vocab, token_types, padding, .. } = *self;
        let (first, most) = (self.first_position(), self.longest());
        let block = self.names().embeddings;
        let lookup = |p: &mut Parameters, name: &str, rows: usize, padding: Option<u32>| {
            let table = Embedding::new(p, &format!("{block}.{name}"), rows, encoder.hidden, padding)?;
            p.start_normal(&format!("{block}.{name}.weight"), encoder.deviation).map(|()| table)
        };
        let table = |p: &mut Parameters, name: &str, rows: usize| {
            let name = format!("{block}.{name}.weight");
            let table = Learned::new(p, &name, &[rows, encoder.hidden])?;
            p.start_normal(&name, encoder.deviation).map(|()| table)
        };
        let words = lookup(p, "word_embeddings", vocab, padding)?;
        let positions = table(p, "position_embeddings", self.positions)?;
        let types = match token_types {
            0 => Types::None,
            2.. if self.pairs => Types::Own(lookup(p, "token_type_embeddings", token_types, None)?),
            _ => Types::First(table(p, "token_type_embeddings", token_types)?),
        };
        let norm = encoder.norm(p, &format!("{block}.LayerNorm"))?;

        let inputs: &[&str] = if self.pairs { &["ids", "types"] } else { &["ids"] };
        Ok(Block::variadic(block, inputs.iter().copied(), ["x"], move |cx, mut inputs| {
            let ids = inputs.remove(0);
            let length = match *ids.dims() {
                [_, length] if length <= most => Ok(length),
                _ => Err(Error::Model(format!("BERT takes [B,T] ids with T up to {most}, not {ids:?}"))),
            }?;
            let places = positions.forward(cx)?;
            let mut places = cx.narrow(places, first..first + length)?;
            if let Types::First(table) = types {
                let table = table.forward(cx)?;
                let first_type = cx.narrow(table, 0..1)?;
                places = cx.broadcast_add(places, first_type)?;
            }
            if let Types::Own(table) = types {
                let own = table.forward(cx, inputs.remove(0))?;
                // In the order of a single text's sum, which then has the same bits either way.
                places = cx.broadcast_add(own, places)?;
            }
            let x = words.forward(cx, ids)?;
            let x = cx.broadcast_add(x, places)?;
            let x = norm.forward(cx, x)?;
            Ok(vec![cx.dropout(x, encoder.dropout)?])
        }))
    }

    /// Its attention and its feed-forward part are separate blocks, so that the planner can hold one at a time.
    fn layer(&self, p: &mut Parameters, layer: usize) -> Result<[Block; 2]> {
        let encoder = &self.encoder;
        let names = self.names();
        let name = |part: &str| format!("{}.{layer}.{part}", names.layers);

        let attention = encoder.self_attention(p, names.attention.map(name), true, layer)?;
        let norm = encoder.norm(p, &name(names.attention_norm))?;
        let dropout = if self.family == Family::DistilBert { 0.0 } else { encoder.dropout };
        let first = Block::new(name("attention"), ["x", "mask"], ["x"], move |cx, [x, mask]| {
            cx.skip_tokens(&mask, 0)?;
            let change = attention.forward(cx, x.clone(), Some(mask))?;
            let change = cx.dropout(change, dropout)?;
            let x = attention.outputs(cx, x)?;
            let sum = cx.add(change, x)?;
            Ok([norm.forward(cx, sum)?])
        });

        let feed_forward = encoder.feed_forward(p, names.feed_forward.map(name))?;
        let norm = encoder.norm(p, &name(names.feed_forward_norm))?;
        let second =
            Block::new(name(names.feed_forward_block), ["x", "mask"], ["x"], move |cx, [x, mask]| {
                cx.skip_tokens(&mask, 0)?;
                let change = feed_forward.forward(cx, x.clone())?;
                let sum = cx.add(change, x)?;
                Ok([norm.forward(cx, sum)?])
            });
        Ok([first, second])
    }
}
