//! Starting weights, notices and predictors, as a program of its own uses them.

use std::cell::RefCell;
use std::rc::Rc;

use candle_core::{Device, Tensor};
use ckpt_train::layers::Linear;
use ckpt_train::weights::{Conventions, Weights};
use ckpt_train::*;

use crate::alone::alone;

fn classifier(classes: usize) -> Result<Model> {
    let mut parameters = Parameters::new();
    let body = Linear::new(&mut parameters, "body", 4, 4)?;
    let head = Linear::new(&mut parameters, "head", 4, classes)?;
    let block = Block::new("all", ["x", "labels"], [], move |cx, [x, labels]| {
        let x = body.forward(cx, x)?;
        head.cross_entropy(cx, x, labels, None).map(|()| [])
    });
    Model::new(parameters, ["x", "labels"], [block])
}

fn batch() -> Result<Batch> {
    let x = Tensor::arange(0_f32, 24.0, &Device::Cpu)?.sin()?.reshape((6, 4))?;
    Ok(Batch::new([x, Tensor::new(&[0_u32, 1, 2, 2, 1, 0], &Device::Cpu)?]))
}

fn builder(classes: usize) -> Result<TrainerBuilder> {
    let optimizer = Optimizer::new(OptimizerKind::Sgd).learning_rate(0.5);
    Ok(Trainer::builder(classifier(classes)?, batch()?).optimizer(optimizer))
}

fn values(trainer: &Trainer, name: &str) -> Result<Vec<f32>> {
    Ok(trainer.tensor(name)?.flatten_all()?.to_vec1()?)
}

#[test]
fn conventions_let_a_classifier_of_another_size_start_afresh() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("five.safetensors");
        let base = builder(5)?.seed(1).build()?;
        base.save_weights(&file)?;

        let weights = Weights::open(&file)?;
        assert!(weights.has("head.weight")? && !weights.has("tail.weight")?);
        assert_eq!(weights.stored_rows(&classifier(3)?, "head.weight")?, Some(5));
        let message = weights.check(&classifier(3)?).unwrap_err().to_string();
        assert!(message.contains("`head.weight` is [5, 4] here, but [3, 4] in the model"), "{message}");

        let conventions = Conventions { classifier: Some("head"), ..Conventions::NONE };
        let trainer = builder(3)?.weights(weights.conventions(conventions)).build()?;
        assert_eq!(values(&trainer, "body.weight")?, values(&base, "body.weight")?);
        assert_eq!(trainer.load_report().missing, ["head.weight", "head.bias"]);
        Ok(())
    });
}

#[test]
fn a_sink_hears_each_notice_in_place_of_standard_error() {
    let stderr = alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("five.safetensors");
        builder(5)?.build()?.save_weights(&file)?;

        let heard = Rc::new(RefCell::new(Vec::new()));
        let sink = heard.clone();
        let notices = Notices::new(move |notice| sink.borrow_mut().push(notice.to_owned()));
        let trainer = builder(3)?.weights(file).partial_weights(true).notices(notices).build()?;
        assert!(heard.borrow().iter().any(|notice| notice.contains("start afresh")), "{heard:?}");
        assert_eq!(*heard.borrow(), trainer.notices());
        Ok(())
    });
    assert!(!stderr.contains("start afresh"), "{stderr}");
}

#[test]
fn an_evaluator_of_a_checkpoint_gives_the_trainers_figures() {
    alone(|| {
        let run = tempfile::tempdir().unwrap();
        let mut trainer = builder(3)?.build()?;
        trainer.step(&batch()?)?;
        trainer.save_checkpoint(run.path())?;

        let evaluator = Predictor::evaluator(classifier(3)?, batch()?).checkpoint(run.path()).build()?;
        assert_eq!(evaluator.evaluate(&batch()?)?, trainer.evaluate(&batch()?)?);
        let (metrics, [targets, guesses]) = evaluator.evaluate_guessing(&batch()?)?;
        assert_eq!(targets, [0, 1, 2, 2, 1, 0]);
        let right = targets.iter().zip(&guesses).filter(|(target, guess)| target == guess).count();
        assert_eq!(metrics.accuracy(), right as f64 / 6.0);
        Ok(())
    });
}

#[test]
fn a_predictors_tensors_have_the_adapter_merged_in() {
    alone(|| {
        let run = tempfile::tempdir().unwrap();
        let mut trainer = builder(3)?.lora(Lora::new().rank(2)).build()?;
        trainer.step(&batch()?)?;
        trainer.save_checkpoint(run.path())?;
        let variables = candle_nn::VarMap::new();
        trainer.copy_to(&variables)?;

        let predictor = Predictor::of_weights(classifier(3)?).checkpoint(run.path()).build()?;
        let tensors = predictor.tensors();
        let names: Vec<&str> = tensors.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["body.weight", "body.bias", "head.weight", "head.bias"]);
        let mut merged = Vec::new();
        tensors[0].1.for_each_piece(&mut |piece| {
            merged.extend(piece);
            Ok(())
        })?;
        assert_eq!(merged, variables.data().lock().unwrap()["body.weight"].flatten_all()?.to_vec1::<f32>()?);
        assert_ne!(merged, values(&trainer, "body.weight")?);
        assert!(predictor.evaluate(&batch()?).unwrap_err().to_string().contains("Predictor::evaluator"));
        Ok(())
    });
}

#[test]
fn a_refusal_gives_a_minimum_that_is_then_met() {
    alone(|| {
        let minimum = builder(3)?.budget(Bytes::mib(1)).build().unwrap_err().minimum_budget().unwrap();
        let mut trainer = builder(3)?.budget(minimum).build()?;
        trainer.step(&batch()?)?;
        assert_eq!(trainer.plan().minimum_budget(), minimum);
        assert_eq!(trainer.step(&Batch::new([])).unwrap_err().minimum_budget(), None);
        Ok(())
    });
}
