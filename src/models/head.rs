//! The last block of a classifier, in training and in prediction.

use ckpt_train::layers::Linear;
use ckpt_train::{Block, Context, Model, Parameters, Result, Value};

type Features = dyn Fn(&mut Context, Value) -> Result<Value>;

/// A classifier but for its last block.
pub(super) struct Classifier {
    pub parameters: Parameters,
    /// What `blocks` read. They write `x`.
    pub inputs: &'static [&'static str],
    pub blocks: Vec<Block>,
    /// Of the last block.
    pub name: &'static str,
    /// From `x` to a vector for each example.
    pub features: Box<Features>,
    pub output: Linear,
}

impl Classifier {
    /// With a cross-entropy against one more input, `labels`.
    pub(super) fn with_loss(self) -> Result<Model> {
        let Self { parameters, inputs, mut blocks, name, features, output } = self;
        blocks.push(Block::new(name, ["x", "labels"], [], move |cx, [x, labels]| {
            let features = features(cx, x)?;
            output.cross_entropy(cx, features, labels, None).map(|()| [])
        }));
        Model::new(parameters, [inputs, &["labels"]].concat(), blocks)
    }

    pub(super) fn with_logits(self) -> Result<Model> {
        let Self { parameters, inputs, mut blocks, name, features, output } = self;
        blocks.push(Block::new(name, ["x"], ["logits"], move |cx, [x]| {
            let features = features(cx, x)?;
            Ok([output.forward(cx, features)?])
        }));
        Model::new(parameters, inputs.iter().copied(), blocks)?.with_outputs(["logits"])
    }
}
