//! The library's losses, gradients and predictions against those recorded in `tests/pytorch`.

mod decoders;
mod layers;
mod networks;

use candle_core::{DType, Device, Tensor};
use ckpt_train::layers::*;
use ckpt_train::{Batch, Block, Mode, Model, Optimizer, OptimizerKind, Parameters, Result, Trainer};

use crate::pytorch::*;

/// One step of a small network, at a rate of one, so that each change is a gradient.
fn check_gradients(name: &str, model: Model, batch: Batch) -> Result<()> {
    let (case, folder) = (&CASES[name], tempfile::tempdir().unwrap());
    let before = case.start(folder.path());
    let mut trainer = Trainer::builder(model, batch.clone())
        .optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(1.0))
        .weights(folder.path().join("weights.safetensors"))
        .mode(Mode::Baseline)
        .build()?;
    let loss = trainer.step(&batch)?.loss;
    let after = before.keys().map(|name| (name.clone(), trainer.tensor(name).unwrap())).collect();
    case.check(&[loss], &before, &after, 1e-5);
    assert!((trainer.evaluate(&batch)?.loss() / case.validation - 1.0).abs() < 1e-5);
    Ok(())
}
