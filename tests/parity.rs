//! Losses, gradients, updates and statistics against PyTorch's, which `parity/expected.py` recorded.

#[path = "parity/adapters.rs"]
mod adapters;
#[path = "parity/chat.rs"]
mod chat;
mod common;
#[path = "parity/encoders.rs"]
mod encoders;
#[path = "parity/language.rs"]
mod language;
#[path = "parity/layers.rs"]
mod layers;

use std::collections::HashMap;
use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor};
use ckpt_train::layers::*;
use ckpt_train::{Batch, Block, Mode, Model, Optimizer, OptimizerKind, Parameters, Result, Trainer};
use common::Folder;
use serde::Deserialize;

#[derive(Deserialize)]
struct Case {
    losses: Vec<f64>,
    validation: f64,
    /// Each tensor's shape, then the norm and the projections of its change.
    changes: HashMap<String, (Vec<usize>, Vec<f64>)>,
}

static CASES: LazyLock<HashMap<String, Case>> = LazyLock::new(|| {
    let files = [
        include_str!("parity/expected.json"),
        include_str!("parity/language.json"),
        include_str!("parity/layers.json"),
    ];
    files.into_iter().flat_map(|json| serde_json::from_str::<HashMap<_, _>>(json).unwrap()).collect()
});

fn noise(name: &str, count: usize) -> impl Iterator<Item = f64> + use<> {
    let seed = crc32fast::hash(name.as_bytes());
    (0..count as u32).map(move |index| {
        let bits =
            (0..2).fold(index.wrapping_add(seed), |bits, _| (bits ^ (bits >> 16)).wrapping_mul(0x45d_9f3b));
        f64::from((bits ^ (bits >> 16)) >> 16) / 32768.0 - 1.0
    })
}

fn tensor<T: candle_core::WithDType>(name: &str, dims: &[usize], value: impl Fn(f64) -> T) -> Tensor {
    Tensor::from_vec(noise(name, dims.iter().product()).map(value).collect(), dims, &Device::Cpu).unwrap()
}

fn ids(name: &str, bound: u32, dims: &[usize]) -> Tensor {
    tensor(name, dims, |x| ((x + 1.0) / 2.0 * f64::from(bound)) as u32)
}

fn ragged(name: &str, rows: usize, length: usize) -> Tensor {
    let last = ids(&format!("{name}.lengths"), length as u32, &[rows, 1]);
    let present = Tensor::arange(0, length as u32, &Device::Cpu).unwrap().broadcast_le(&last).unwrap();
    ((ids(name, 21, &[rows, length]) + 2.0).unwrap() * present.to_dtype(DType::U32).unwrap()).unwrap()
}

impl Case {
    /// Writes the first weights to `weights.safetensors`.
    fn start(&self, folder: &Folder) -> HashMap<String, Tensor> {
        let first = |(name, (dims, _)): (&String, &(Vec<usize>, _))| {
            let centre = f64::from(name.ends_with(".weight") || name.ends_with("_var"));
            let values = match &dims[..] {
                [] => Tensor::new(0i64, &Device::Cpu).unwrap(),
                [_] => tensor(name, dims, |x| (x / 4.0 + centre) as f32),
                [_, fan @ ..] => {
                    let bound = (3.0 / fan.iter().product::<usize>() as f64).sqrt();
                    tensor(name, dims, |x| (x * bound) as f32)
                }
            };
            (name.clone(), values)
        };
        let weights = self.changes.iter().map(first).collect();
        candle_core::safetensors::save(&weights, folder.path("weights.safetensors")).unwrap();
        weights
    }

    /// Holds each trained tensor's change to `tolerance` of its norm, and running statistics to less.
    fn check(
        &self,
        losses: &[f64],
        before: &HashMap<String, Tensor>,
        after: &HashMap<String, Tensor>,
        tolerance: f64,
    ) {
        assert_eq!((losses.len(), after.len()), (self.losses.len(), self.changes.len()));
        for (got, expected) in losses.iter().zip(&self.losses) {
            assert!(
                (got - expected).abs() < 1e-4_f64.min(tolerance),
                "losses {losses:?}, not {:?}",
                self.losses
            );
        }
        let values =
            |t: &Tensor| t.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1::<f64>().unwrap();
        for (name, (dims, expected)) in &self.changes {
            assert_eq!(
                (after[name].dims(), after[name].dtype()),
                (&dims[..], before[name].dtype()),
                "{name}"
            );
            let change: Vec<f64> =
                values(&after[name]).iter().zip(values(&before[name])).map(|(a, b)| a - b).collect();
            let norm = change.iter().map(|x| x * x).sum::<f64>().sqrt();
            let along =
                |i| noise(&format!("{name}.{i}"), change.len()).zip(&change).map(|(a, b)| a * b).sum::<f64>();
            let got = [norm, along(0), along(1), along(2)];
            let share = if name.contains("running_") { tolerance.min(1e-3) } else { tolerance };
            // The second term is the rounding of the weights themselves to f32.
            let allowed = share * expected[0] + 1e-7 * (change.len() as f64).sqrt();
            assert!(
                got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= allowed),
                "{name}: {got:?}, not {expected:?}"
            );
        }
    }
}

/// One step of a small network, at a rate of one, so that each change is a gradient.
fn check_gradients(name: &str, model: Model, batch: Batch) -> Result<()> {
    let (case, folder) = (&CASES[name], Folder::with_config(""));
    let before = case.start(&folder);
    let mut trainer = Trainer::builder(model, batch.clone())
        .optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(1.0))
        .weights(folder.path("weights.safetensors"))
        .mode(Mode::Baseline)
        .build()?;
    let loss = trainer.step(&batch)?.loss;
    let after = before.keys().map(|name| (name.clone(), trainer.tensor(name).unwrap())).collect();
    case.check(&[loss], &before, &after, 1e-5);
    assert!((trainer.evaluate(&batch)?.loss() / case.validation - 1.0).abs() < 1e-5);
    Ok(())
}

#[test]
fn embedding_linear_activation_and_loss_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let (table, tied) =
        (Embedding::new(&mut p, "table", 7, 6, Some(0))?, Linear::without_bias(&mut p, "table", 6, 7)?);
    let (first, second) = (Linear::new(&mut p, "first", 6, 6)?, Linear::new(&mut p, "second", 6, 6)?);
    let block = Block::new("all", ["ids", "targets"], [], move |cx, [ids, targets]| {
        let x = table.forward(cx, ids)?;
        let a = first.forward(cx, x.clone()).and_then(|x| cx.tanh(x))?;
        let b = second.forward(cx, x).and_then(|x| cx.relu(x))?;
        let hidden = cx.add(a, b).and_then(|x| cx.reshape(x, &[20, 6]))?;
        let logits = tied.forward(cx, hidden)?;
        cx.cross_entropy(logits, targets, Some(0)).map(|()| [])
    });
    let targets = ids("targets", 7, &[20]);
    let count = targets.to_vec1::<u32>()?.iter().filter(|&&id| id != 0).count();
    let batch = Batch::new([ids("ids", 7, &[4, 5]), targets]).with_count(count);
    check_gradients("dense", Model::new(p, ["ids", "targets"], [block])?, batch)
}

#[test]
fn convolution_batch_norm_and_pooling_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let mut unit = |i: usize, inputs, outputs, size, stride| {
        let conv = Conv2d::new(&mut p, &format!("c{i}"), inputs, outputs, size).unwrap().stride(stride);
        (conv, BatchNorm::new(&mut p, &format!("n{i}"), outputs).unwrap())
    };
    let units = [unit(0, 3, 5, 7, 2), unit(1, 5, 6, 3, 2), unit(2, 6, 7, 3, 1), unit(3, 5, 7, 1, 2)];
    let stem = ImageStem::new(units[0].0, units[0].1).normalized([0.5, 0.25, 0.75], [0.5, 0.25, 1.0]);
    let head = Linear::new(&mut p, "head", 7, 4)?;
    let block = Block::new("all", ["pixels", "labels"], [], move |cx, [pixels, labels]| {
        let x = stem.forward(cx, pixels)?;
        let branch = units[1].0.forward(cx, x.clone()).and_then(|x| units[1].1.forward_relu(cx, x))?;
        let branch = units[2].0.forward(cx, branch)?;
        let shortcut = units[3].0.forward(cx, x).and_then(|x| units[3].1.forward(cx, x))?;
        let x = units[2].1.forward_add_relu(cx, branch, shortcut)?;
        let x = cx.max_pool(x, 2, 1, 0).and_then(|x| cx.mean_pool(x))?;
        head.cross_entropy(cx, x, labels, None).map(|()| [])
    });
    let batch =
        Batch::new([ids("pixels", 256, &[3, 29, 38, 3]).to_dtype(DType::U8)?, ids("labels", 4, &[3])]);
    check_gradients("image", Model::new(p, ["pixels", "labels"], [block])?, batch)
}

#[test]
fn gru_attention_and_shape_gradients_match_pytorch() -> Result<()> {
    let mut p = Parameters::new();
    let (table, cell) = (Embedding::new(&mut p, "table", 23, 4, None)?, GruCell::new(&mut p, "cell", 4, 6)?);
    let (attention, head) =
        (AdditiveAttention::new(&mut p, "score", 6)?, Linear::new(&mut p, "head", 12, 3)?);
    let block = Block::new("all", ["labels", "source"], [], move |cx, [labels, source]| {
        let inputs = table.forward(cx, source.clone()).and_then(|x| cell.project(cx, x))?;
        let (mut state, mut states) = (cx.zeros(&[4, 6])?, Vec::new());
        for (input, mask) in cx.unstack(inputs)?.into_iter().zip(cx.unstack(source.clone())?) {
            state = cell.step(cx, input, state, Some(mask))?;
            states.push(state.clone());
        }
        let memory = cx.stack(states)?;
        let context = attention.forward(cx, state.clone(), memory.clone(), memory.clone(), source)?;
        let middle = cx.narrow(memory, 1..3).and_then(|x| cx.unstack(x))?;
        let rows = vec![cx.concat_last(vec![context, state])?, cx.concat_last(middle)?];
        let rows = cx.concat(rows)?;
        head.cross_entropy(cx, rows, labels, None).map(|()| [])
    });
    let batch = Batch::new([ids("labels", 3, &[8]), ragged("source", 4, 5).t()?]);
    check_gradients("recurrent", Model::new(p, ["labels", "source"], [block])?, batch)
}

/// Trains through the command, on batches of `rows` in order, and validates on the first of them.
fn check_run(name: &str, config: &str, [inputs, targets]: [Tensor; 2], rows: usize, tolerance: f64) {
    let data = "[data]\nkind = 'tensors'\ntrain = 'train.safetensors'\nvalidation = 'first.safetensors'\nshuffle = false";
    let folder = Folder::with_config(&format!(
        "{data}\nbatch_size = {rows}\n[train]\nepochs = 1\n[model]\nweights = 'weights.safetensors'\n{config}"
    ));
    for (file, count) in [("train.safetensors", inputs.dims()[0]), ("first.safetensors", rows)] {
        let tensors = [("inputs", &inputs), ("targets", &targets)]
            .map(|(key, t)| (key, t.narrow(0, 0, count).unwrap()));
        candle_core::safetensors::save(&tensors.into(), folder.path(file)).unwrap();
    }
    let (case, before) = (&CASES[name], CASES[name].start(&folder));
    let report = folder.run("config.toml --json --device cpu --mode checkpoint --budget min").json();
    let saved = folder.path(report["checkpoint"].as_str().unwrap()).join("model.safetensors");
    let losses: Vec<f64> = serde_json::from_value(report["losses"].clone()).unwrap();
    case.check(&losses, &before, &candle_core::safetensors::load(saved, &Device::Cpu).unwrap(), tolerance);
    let validation = report["validation"]["loss"].as_f64().unwrap();
    assert!((validation / case.validation - 1.0).abs() < tolerance, "{validation}, not {}", case.validation);
}

/// Rounding can flip a ReLU, which moves a whole network's update by a few percent.
#[test]
fn resnets_match_torchvision_on_odd_non_square_images() {
    for kind in ["resnet18", "resnet34", "resnet50"] {
        let config = format!(
            "kind = '{kind}'\nclasses = 5\n[optimizer]\nkind = 'sgd'\nlr = 0.01\nmomentum = 0.9\nweight_decay = 0.01"
        );
        let data = [tensor("images", &[6, 3, 45, 67], |x| x as f32), ids("labels", 5, &[6])];
        check_run(kind, &config, data, 6, 0.05);
    }
}

#[test]
fn the_seq2seq_matches_pytorch_on_ragged_rows_with_every_optimizer() {
    let optimizers = [
        ("sgd", "lr = 0.5\nmomentum = 0.9\nweight_decay = 0.01"),
        ("rmsprop", "momentum = 0.5\nweight_decay = 0.01"),
        ("adam", "lr = 0.01\nweight_decay = 0.01"),
        ("adamw", "lr = 0.01"),
    ];
    for (kind, settings) in optimizers {
        let model = "kind = 'seq2seq'\nvocab = 23\nembedding = 6\nhidden = 10\nattention = 7";
        let config = format!(
            "{model}\n[optimizer]\nkind = '{kind}'\nclip_norm = 0.3\nschedule = 'cosine'\n{settings}"
        );
        check_run(kind, &config, [ragged("source", 12, 11), ragged("target", 12, 9)], 3, 5e-4);
    }
}
