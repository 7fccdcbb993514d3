//! `seq2seq`: a recurrent translation model with attention.

use candle_core::DType;
use ckpt_train::models::seq2seq::{self, Seq2Seq};
use ckpt_train::weights::Conventions;
use ckpt_train::{Batch, Model, Result};

use super::batches;
use super::kind::{Accuracy, Kind, Rates, Setup, Shapes, UnusedFlags};
use crate::config::{DataKind, Example, KindSpec, ModelConfig, ModelKey, limits};
use crate::data::{HostBatch, Task};
use crate::job::weights::{Axis, Layout, Side};
use crate::prediction::{Inputs, Request, Translator, translate};

const KEYS: &[ModelKey] = &[
    ModelKey::size("embedding", 500, limits::WIDTH),
    ModelKey::size("hidden", 1000, limits::WIDTH),
    ModelKey::size("attention", 1000, limits::WIDTH),
    ModelKey::fraction("dropout", 0.0),
    ModelKey::VOCAB,
];

const AXES: &[Axis] = &[
    Axis { things: "source tokens", side: Side::Source, parameters: &["source_embedding.weight"] },
    Axis {
        things: "target tokens",
        side: Side::Target,
        parameters: &["target_embedding.weight", "output.weight", "output.bias"],
    },
];

fn network(config: &ModelConfig, task: Task) -> Result<Seq2Seq> {
    let mut network = Seq2Seq::new(task.sizes(), task.extents());
    network.embedding = config.get("embedding")?;
    network.hidden = config.get("hidden")?;
    network.attention = config.get("attention")?;
    network.dropout = config.get("dropout")?;
    Ok(network)
}

pub(super) struct Seq2SeqKind;

impl Kind for Seq2SeqKind {
    fn spec(&self) -> KindSpec {
        KindSpec {
            name: "seq2seq",
            keys: KEYS,
            data_kinds: &[DataKind::Pairs, DataKind::Tensors, DataKind::Synthetic],
            example: Example::Pair,
            has_batch_norm: false,
            carries_state: false,
            pretrained: None,
        }
    }

    fn template(&self) -> String {
        include_str!("templates/seq2seq.toml").into()
    }

    fn model(&self, Setup { config, data, .. }: Setup) -> Result<Model> {
        network(&config.model, data.task())?.model()
    }

    fn inputs(&self, Setup { data, rows, .. }: Setup) -> Shapes {
        let [source, target] = data.task().extents();
        [source, target, target].map(|length| (DType::U32, vec![length, rows])).into()
    }

    fn batch(&self, host: HostBatch) -> Result<Batch> {
        let HostBatch::Tokens { source, target, rows } = host else { return Err(batches::other_examples()) };
        seq2seq::batch(source, target, rows)
    }

    fn weights(&self) -> Layout {
        Layout { conventions: Conventions::NONE, axes: AXES }
    }

    fn rates(&self, setup: Setup) -> Result<Rates> {
        Rates::recurrent(setup)
    }

    fn accuracy(&self) -> Accuracy {
        Accuracy::PER_TOKEN
    }

    fn is_recurrent(&self) -> bool {
        true
    }

    fn translator(&self, Setup { config, data, .. }: Setup) -> Result<Option<Box<dyn Translator>>> {
        Ok(Some(Box::new(network(&config.model, data.task())?)))
    }

    fn unused_flags(&self) -> UnusedFlags {
        UnusedFlags { ids: &["top", "length", "temperature", "top_p"], model: "a seq2seq" }
    }

    fn predict(&self, request: &Request, inputs: Inputs) -> Result<()> {
        let mut network = network(&request.config.model, request.task)?;
        let max_length = request.config.data.max_length;
        if max_length != request.trained_with.data.max_length {
            network.lengths = [max_length; 2];
        }
        translate(request, inputs, &network)
    }
}
