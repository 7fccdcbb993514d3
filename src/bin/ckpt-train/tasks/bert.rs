//! `bert`: a BERT or a DistilBERT with a classifier, as a Transformers `config.json` describes it.

use ckpt_train::models::bert::Bert;
use ckpt_train::{Error, Lora, Model, Result};
use serde_json::{Value, json};

use super::encoder::{self, KeyNames};
use super::kind::{Exported, Kind, Setup};
use crate::config::DataKind::{Labelled, Synthetic, Tensors};
use crate::config::{
    Architecture, Example, KindSpec, Pretrained, PretrainedSpec, TOKENIZER_SETTINGS, WORD_PIECES, limits,
};
use crate::data::Task;
use crate::job::weights::WeightLayout;
use crate::prediction::{Inputs, Request, label};

const DISTILBERT: KeyNames = KeyNames {
    hidden: "dim",
    intermediate: "hidden_dim",
    layers: "n_layers",
    heads: "n_heads",
    activation: "activation",
    dropout: "dropout",
    attention_dropout: "attention_dropout",
};

pub(super) struct BertKind;

impl Kind for BertKind {
    fn spec(&self) -> KindSpec {
        KindSpec {
            template: include_str!("templates/bert.toml"),
            keys: &["config"],
            pretrained: Some(PretrainedSpec {
                check: |architecture| read_sizes(architecture).map(drop),
                model_types: || vec!["bert", "distilbert"],
                sample_name: "sample:tiny-bert",
                sample_json: include_str!("templates/tiny-bert.json"),
                sample_companions: &[
                    (WORD_PIECES, include_str!("templates/tiny-bert.txt")),
                    (TOKENIZER_SETTINGS, r#"{"do_lower_case": true, "model_max_length": 128}"#),
                ],
            }),
            ..KindSpec::new("bert", Example::Labelled, &[Labelled, Tensors, Synthetic])
        }
    }

    fn model(&self, Setup { data, .. }: Setup) -> Result<Model> {
        let network = network(data.pretrained(), data.task())?;
        match data.task().extents() {
            [length, _] if length > network.positions => Err(Error::Input(format!(
                "the data's rows have {length} ids, but the model has positions for only {}",
                network.positions
            ))),
            _ => network.model(),
        }
    }

    fn weights(&self) -> WeightLayout {
        encoder::layout(&["bert.", "distilbert."], &["bert.pooler.dense", "pre_classifier"])
    }

    fn lora(&self, lora: Lora) -> Lora {
        // For this task PEFT expects a whole classifier, and not an adapter on one.
        if lora.adapts("classifier") { lora } else { lora.task_type("SEQ_CLS") }
    }

    fn recomputed_in(&self, block: &str, _least: bool) -> Option<&'static str> {
        encoder::recomputed_in(block)
    }

    fn architecture_changes(&self, setup: Setup) -> Vec<(&'static str, Value)> {
        let class = match setup.data.pretrained().is_some_and(|model| is_distilled(model.architecture())) {
            true => "DistilBertForSequenceClassification",
            false => "BertForSequenceClassification",
        };
        vec![("architectures", json!([class]))]
    }

    fn exported(&self, request: &Request) -> Result<Option<Exported>> {
        let model = network(request.pretrained.as_ref(), request.task)?.predictor()?;
        Ok(Some(Exported { model, decoder: None }))
    }

    fn predict(&self, request: &Request, inputs: Inputs) -> Result<()> {
        let model = network(request.pretrained.as_ref(), request.task)?.predictor()?;
        label(request, inputs, model)
    }
}

fn network(pretrained: Option<&Pretrained>, task: Task) -> Result<Bert> {
    let mut network = Pretrained::network(pretrained, read_sizes)?;
    network.classes = task.sizes()[0];
    Ok(network)
}

fn is_distilled(keys: Architecture) -> bool {
    keys.0["model_type"] == "distilbert"
}

/// The sizes in a `config.json`, or what is wrong with it.
fn read_sizes(keys: Architecture) -> Result<Bert, String> {
    let expected = r#""bert" or "distilbert", as no other text encoder is built in"#;
    keys.get("model_type", None, expected, |value| (value == "bert" || value == "distilbert").then_some(()))?;
    keys.only_value("position_embedding_type", "absolute")?;
    for key in ["is_decoder", "add_cross_attention", "sinusoidal_pos_embds"] {
        keys.only_value(key, false)?;
    }

    let mut bert;
    if is_distilled(keys) {
        bert = Bert::distilled(2);
        let epsilon = bert.encoder.epsilon;
        bert.encoder = DISTILBERT.read(keys, bert.encoder)?;
        // Transformers' DistilBERT takes no notice of `layer_norm_eps`.
        bert.encoder.epsilon = epsilon;
        bert.classifier_dropout = keys.rate("seq_classif_dropout", bert.classifier_dropout)?;
    } else {
        bert = Bert::base(2);
        bert.encoder = KeyNames::USUAL.read(keys, bert.encoder)?;
        bert.token_types = keys.size("type_vocab_size", Some(bert.token_types), 1..=limits::VOCAB)?;
        bert.classifier_dropout = keys.rate("classifier_dropout", bert.encoder.dropout)?;
    }
    bert.vocab = keys.size("vocab_size", None, 1..=limits::VOCAB)?;
    bert.positions =
        keys.size("max_position_embeddings", Some(bert.positions), 1..=limits::SEQUENCE_LENGTH)?;
    if keys.0.get("pad_token_id").is_some() {
        bert.padding = keys.ids("pad_token_id").first().copied().filter(|&id| (id as usize) < bert.vocab);
    }
    Ok(bert)
}
