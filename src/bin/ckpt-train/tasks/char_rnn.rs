//! `char-rnn`: a recurrent language model over a text's own characters.

use candle_core::{DType, Device, Tensor};
use ckpt_train::models::char_rnn::{Cell, CharRnn};
use ckpt_train::weights::Conventions;
use ckpt_train::{Batch, Model, Predictor, Result};

use super::kind::{Kind, Setup};
use crate::config::DataKind::{Synthetic, Tensors, Text};
use crate::config::{Example, KindSpec, ModelConfig};
use crate::data::Task;
use crate::job::weights::{Axis, Side, WeightLayout};
use crate::prediction::{Inputs, LanguageModel, Request, generate};

const AXES: &[Axis] = &[Axis {
    things: "characters",
    side: Side::Target,
    parameters: &["embedding.weight", "output.weight", "output.bias"],
}];

fn network(config: &ModelConfig, task: Task) -> CharRnn {
    let mut network = CharRnn::new(task.sizes()[0]);
    network.embedding = config.embedding;
    network.hidden = config.hidden;
    network.layers = config.layers;
    network.cell = if config.cell == "gru" { Cell::Gru } else { Cell::Lstm };
    network.dropout = config.dropout as f32;
    network
}

pub(super) struct CharRnnKind;

impl Kind for CharRnnKind {
    fn spec(&self) -> KindSpec {
        KindSpec {
            template: include_str!("templates/char-rnn.toml"),
            is_recurrent: true,
            keys: &["embedding", "hidden", "dropout", "vocab", "cell", "layers"],
            usual_embedding: 64,
            usual_hidden: 256,
            carries_state: true,
            ..KindSpec::new("char-rnn", Example::Text, &[Text, Tensors, Synthetic])
        }
    }

    fn model(&self, Setup { config, data, rows, .. }: Setup) -> Result<Model> {
        let [length, _] = data.task().extents();
        // Only a text's rows go on from one batch to the next.
        let streams = (config.data.kind == Text).then_some(rows);
        network(&config.model, data.task()).model(length, streams)
    }

    fn weights(&self) -> WeightLayout {
        WeightLayout { conventions: Conventions::NONE, axes: AXES }
    }

    fn predict(&self, request: &Request, inputs: Inputs) -> Result<()> {
        let network = network(&request.config.model, request.task);
        let model = LanguageModel {
            next: &|predictor, ids, memory| next(network, predictor, ids[0], memory),
            is_recurrent: true,
            // A small recurrent model that always takes the likeliest character soon repeats itself.
            default_temperature: 0.8,
        };
        let mut shapes = vec![(DType::U32, vec![1, 1])];
        shapes.resize(1 + network.state_names().len(), (DType::F32, vec![1, network.hidden]));
        let pass = (network.predictor()?, Batch::shaped(&shapes)?);
        generate(request, inputs, vec![pass], model)
    }
}

/// The logits after `id`. `memory` is empty at a text's start, and never grows.
fn next(network: CharRnn, predictor: &Predictor, id: u32, memory: &mut Vec<Tensor>) -> Result<Tensor> {
    if memory.is_empty() {
        let zeros = Tensor::zeros((1, network.hidden), DType::F32, &Device::Cpu)?;
        *memory = vec![zeros; network.state_names().len()];
    }
    let id = Tensor::new(&[[id]], &Device::Cpu)?;
    *memory = predictor.predict_with(0, &Batch::new([id].into_iter().chain(memory.drain(..))))?;
    Ok(memory.remove(memory.len() - 1))
}
