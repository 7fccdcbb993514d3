//! Predictions with and without a trainer, and weights to and from Candle's own.

use candle_nn::{Module, VarBuilder, VarMap};

use super::open::{batch, builder, distance, ids, network};
use super::*;

/// [`network`] in plain Candle: its first `hidden` and its logits.
fn stock(variables: &VarMap) -> Result<impl Fn(&Tensor) -> Result<[Tensor; 2]> + use<>> {
    let vb = VarBuilder::from_varmap(variables, DType::F32, &Device::Cpu);
    let table = candle_nn::embedding(4096, 64, vb.pp("table"))?;
    let up = candle_nn::linear(64, 1024, vb.pp("body.up"))?;
    let down = candle_nn::linear(1024, 64, vb.pp("body.down"))?;
    let head = candle_nn::linear(128, 4, vb.pp("head"))?;
    Ok(move |ids: &Tensor| {
        let hidden = table.forward(ids)?;
        let logits = hidden.apply(&up)?.tanh()?.apply(&down)?.flatten_from(1)?.apply(&head)?;
        Ok([hidden, logits])
    })
}

#[test]
fn a_varmap_goes_in_trains_and_comes_back_to_the_modules_that_were_built_on_it() {
    each_alone(0..3, |case| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let variables = VarMap::new();
        let stock = stock(&variables)?;
        let optimizer = Optimizer::new(OptimizerKind::Adam).learning_rate(1e-2);
        let builder = builder(8)?.variables(&variables).optimizer(optimizer);
        let mut trainer = match case {
            0 => builder,
            1 => builder.offload_dir(folder.path()).budget(Budget::Minimum),
            _ => builder.lora(Lora::default()),
        }
        .build()?;
        assert_eq!(*trainer.load_report(), LoadReport::default());

        let unlabelled = Batch::new([ids(0..5)?]);
        let before = stock(&ids(0..5)?)?;
        let predicted = trainer.predict(&unlabelled, ["table/hidden", "logits"])?;
        assert!(distance(&predicted[0], &before[0])? == 0.0 && distance(&predicted[1], &before[1])? < 1e-4);

        trainer.step(&batch(0..8)?)?;
        let logits = trainer.predict(&batch(0..5)?, ["logits"])?.remove(0);
        assert!(
            distance(&logits, &before[1])? > 1e-2 && distance(&stock(&ids(0..5)?)?[1], &before[1])? == 0.0
        );
        trainer.copy_to(&variables)?;
        assert!(distance(&stock(&ids(0..5)?)?[1], &logits)? < 1e-4);

        let fresh = VarMap::new();
        trainer.copy_to(&fresh)?;
        assert_eq!(fresh.all_vars().len(), 7);
        let odd = VarMap::new();
        odd.get(3, "head.bias", candle_nn::Init::Const(0.0), DType::F32, &Device::Cpu)?;
        assert!(trainer.copy_to(&odd).unwrap_err().to_string().contains("`head.bias` is f32 [3]"));

        // The same from a checkpoint, with no trainer.
        let saved = trainer.save_checkpoint(folder.path().join("run"))?;
        drop(trainer);
        let predictor =
            || Ok::<_, Error>(Predictor::builder(network()?.with_outputs(["logits"])?, unlabelled.clone()));
        let merged = predictor()?.variables(&fresh).build()?;
        assert!(distance(&merged.predict(&unlabelled)?[0], &logits)? < 1e-4);
        match predictor()?.checkpoint(saved).build() {
            Ok(loaded) => assert!(case < 2 && distance(&loaded.predict(&batch(0..5)?)?[0], &logits)? < 1e-5),
            Err(error) => {
                assert!(case == 2 && error.to_string().contains("not the frozen weights"), "{error}")
            }
        }
        Ok(())
    });
}

#[test]
fn a_predictor_takes_a_lora_checkpoint_and_reads_its_base_as_needed() {
    alone(|| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let base = folder.path().join("base.safetensors");
        builder(8)?.build()?.save_weights(&base)?;
        let mut trainer = builder(8)?.weights(&base).lora(Lora::default()).build()?;
        trainer.step(&batch(0..8)?)?;
        let logits = trainer.predict(&batch(0..8)?, ["logits"])?.remove(0);
        let saved = trainer.save_checkpoint(folder.path().join("run"))?;
        drop(trainer);

        let both = Predictor::builder(network()?.with_outputs(["logits"])?, batch(0..8)?)
            .also(network()?.with_outputs(["hidden"])?, Batch::new([ids(0..3)?]));
        let refusal = both.clone().checkpoint(&saved).budget(Bytes::mib(1)).build().unwrap_err();
        let minimum = refusal.minimum_budget().unwrap();
        for builder in [both.clone().checkpoint(&saved), both.clone().weights(&base).adapter(&saved)] {
            let predictor = builder.quiet(true).budget(minimum).build()?;
            assert!(distance(&predictor.predict(&Batch::new([ids(0..8)?]))?[0], &logits)? < 1e-5);
            assert_eq!(predictor.predict_with(1, &batch(0..2)?)?[0].dims(), [2, 2, 64]);
            assert!(
                predictor.predict_with(1, &batch(0..4)?).is_err()
                    && predictor.predict_with(2, &batch(0..2)?).is_err()
            );
        }
        assert_within(minimum);
        assert!(both.build().unwrap_err().to_string().contains("needs weights"));
        Ok(())
    });
}

/// Time-major: `[3,B,8]` to `[B,64]`, by way of 2,048 features.
fn wide(p: &mut Parameters, name: &str) -> Result<Block> {
    let up = Linear::new(p, "up", 8, 2048)?;
    let down = Linear::new(p, "down", 2048, 64)?;
    let pool = Foreign::new(p, "pool", |vb| {
        Ok(candle_nn::seq().add_fn(|x| x.sum(0)).add(candle_nn::linear(64, 64, vb)?))
    })?;
    Ok(Block::new(name, ["x"], ["features"], move |cx, [x]| {
        let x = up.forward(cx, x).and_then(|x| cx.tanh(x))?;
        Ok([down.forward(cx, x).and_then(|x| pool.forward(cx, x))?])
    }))
}

#[test]
fn a_stock_modules_predictions_hold_the_budget_and_join_their_micro_batches() {
    alone(|| {
        let model = || {
            let mut p = Parameters::new();
            let blocks = [
                wide(&mut p, "wide")?,
                Block::new("loss", ["features"], [], |cx, [x]| cx.add_loss(x).map(|()| [])),
            ];
            Ok::<_, Error>(Model::new(p, ["x"], blocks)?.micro_batches(1))
        };
        let x = values(&[3, 301, 8])?;
        let batch = Batch::new([x.clone()]);
        let mut trainer = Trainer::builder(model()?, batch.clone())
            .mode(Mode::Checkpoint)
            .budget(Budget::Minimum)
            .build()?;
        assert!(trainer.plan().micro_batches() > 1);
        let predicted = trainer.predict(&batch, ["features", "x"])?;
        assert_eq!(distance(&predicted[1], &x)?, 0.0);
        assert!(
            trainer
                .predict(&batch, ["logits"])
                .unwrap_err()
                .to_string()
                .contains("the last values are features")
        );
        assert_within(trainer.plan().budget());
        let variables = VarMap::new();
        trainer.copy_to(&variables)?;
        drop(trainer);

        let builder = Predictor::builder(model()?.with_outputs(["features"])?, batch.clone());
        let predictor = builder.variables(&variables).budget(Budget::Minimum).build()?;
        assert!(distance(&predictor.predict(&batch)?[0], &predicted[0])? < 1e-4);
        assert_within(predictor.budget());
        Ok(())
    });
}

#[test]
fn a_prediction_with_no_room_is_refused_and_training_goes_on_under_the_same_plan() {
    alone(|| {
        let mut p = Parameters::new();
        let layer = Linear::new(&mut p, "layer", 8, 8)?;
        let mut blocks = vec![Block::new("layer", ["x"], ["x"], move |cx, [x]| Ok([layer.forward(cx, x)?]))];
        let names: Vec<String> = (0..40).map(|index| format!("big{index}")).collect();
        blocks.extend(
            names.iter().map(|name| Block::new(name, [], [name], |cx, []| Ok([cx.zeros(&[1 << 19])?]))),
        );
        blocks.push(Block::new("loss", ["x"], [], |cx, [x]| cx.add_loss(x).map(|()| [])));
        let batch = Batch::new([values(&[4, 8])?]);
        let mut trainer =
            Trainer::builder(Model::new(p, ["x"], blocks)?, batch.clone()).budget(Budget::Minimum).build()?;
        let planned = trainer.plan().predicted_peak();
        let message = trainer.predict(&batch, &names).unwrap_err().to_string();
        assert!(message.contains("no room for this prediction"), "{message}");
        assert!(!trainer.step(&batch)?.skipped && trainer.plan().predicted_peak() == planned);
        assert_within(trainer.plan().budget());
        Ok(())
    });
}

#[test]
fn a_prediction_that_fills_the_budget_in_small_pieces_leaves_room_to_refuse_the_last() {
    alone(|| {
        let mut p = Parameters::new();
        let layer = Linear::new(&mut p, "layer", 8, 8)?;
        let names: Vec<String> = (0..400).map(|index| format!("piece{index}")).collect();
        let pieces = Block::variadic("pieces", ["x"], &names, |cx, x| {
            (0..400).map(|_| cx.zeros(&[if cx.is_training() { 1 } else { x[0].dims()[0] << 14 }])).collect()
        });
        let loss = Block::new("loss", ["x"], [], move |cx, [x]| {
            layer.forward(cx, x).and_then(|x| cx.add_loss(x)).map(|()| [])
        });
        let batch = Batch::new([values(&[1, 8])?]);
        let builder = Trainer::builder(Model::new(p, ["x"], [pieces, loss])?, batch.clone());
        let mut trainer = builder.budget(Budget::Minimum).build()?;
        let mut kept = Vec::new();
        let refusal = loop {
            match trainer.predict(&batch, &names) {
                Ok(outputs) => kept.push(outputs),
                Err(refusal) => break refusal,
            }
        };
        assert!(matches!(refusal, Error::OutOfMemory(_)), "{refusal}");
        assert_within(trainer.plan().budget() - Bytes::mib(1));
        Ok(())
    });
}

#[test]
fn a_backbone_loads_under_a_new_head_and_the_report_says_what_did_not() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("body.safetensors");
        let tensors = [
            ("up.weight", values(&[1024, 64])?),
            ("up.bias", values(&[1024])?),
            ("down.weight", values(&[64, 1024])?),
            ("down.bias", values(&[10])?),
            ("pooler.weight", values(&[3])?),
        ];
        candle_core::safetensors::save(&tensors.into(), &file)?;
        let builder = builder(8)?.weights(&file).weights_prefix("body");
        assert!(builder.clone().build().unwrap_err().to_string().contains("is missing"));

        let trainer = builder.clone().partial_weights(true).build()?;
        assert_eq!(distance(&trainer.tensor("body.up.weight")?, &values(&[1024, 64])?)?, 0.0);
        assert_eq!(
            trainer.load_report().missing,
            ["table.weight", "body.down.bias", "head.weight", "head.bias"]
        );
        assert_eq!(trainer.load_report().unused, ["down.bias", "pooler.weight"]);
        assert!(trainer.notices().iter().any(|notice| notice.contains("`down.bias` is [10] in the weights")));
        let fresh = super::open::builder(8)?.build()?;
        assert_eq!(distance(&trainer.tensor("head.weight")?, &fresh.tensor("head.weight")?)?, 0.0);

        // Under LoRA what is new trains whole, and a checkpoint holds it.
        let tuning = builder.clone().partial_weights(true).lora(Lora::default());
        let mut tuned = tuning.clone().build()?;
        assert!(tuned.parameters().iter().any(|one| one.name == "head.weight" && one.trained));
        tuned.step(&batch(0..8)?)?;
        let saved = tuned.save_checkpoint(folder.path().join("run"))?;
        assert_eq!(tuning.resume(saved).build()?.step(&batch(0..8)?)?, tuned.step(&batch(0..8)?)?);

        let stranger = builder.partial_weights(true).variables(&VarMap::new());
        assert!(stranger.build().unwrap_err().to_string().contains("every tensor of the model is missing"));
        Ok(())
    });
}

#[test]
fn stock_modules_give_the_same_bits_with_their_state_on_disk_and_frozen_weights_in_their_file() {
    alone(|| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let file = folder.path().join("frozen.safetensors");
        let frozen = (values(&[384, 384])? * 0.05)?.to_dtype(DType::BF16)?;
        candle_core::safetensors::save(&[("layers.1.weight", frozen)].into(), &file)?;
        let mut p = Parameters::new();
        let mut blocks = Vec::new();
        for index in 0..8 {
            let layer = Foreign::new(&mut p, &format!("layers.{index}"), |vb| {
                Ok(candle_nn::seq().add(candle_nn::linear(384, 384, vb)?).add_fn(|x| x.tanh()))
            })?;
            blocks.push(layer.block(["x"], ["x"]));
        }
        blocks.push(classifier(&mut p, "head", 384)?);
        let batch = Batch::new([values(&[4, 384])?, labels(4)?]);
        let builder = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone())
            .mode(Mode::Checkpoint)
            .optimizer(Optimizer::new(OptimizerKind::Adam))
            .weights(&file)
            .partial_weights(true)
            .freeze("layers.1");

        let mut away = builder.clone().offload_dir(folder.path()).budget(Budget::Minimum).build()?;
        let offload = &serde_json::to_value(away.plan()).unwrap()["offload"];
        assert!(offload["written_bytes"].as_u64() > Some(0), "{offload}");
        let steps = [away.step(&batch)?, away.step(&batch)?];
        away.save_weights(folder.path().join("away"))?;
        assert_within(away.plan().budget());
        drop(away);

        let mut resident = builder.offload(false).build()?;
        assert_eq!([resident.step(&batch)?, resident.step(&batch)?], steps);
        resident.save_weights(folder.path().join("resident"))?;
        let [away, resident] =
            ["away", "resident"].map(|name| std::fs::read(folder.path().join(name)).unwrap());
        assert!(away == resident);
        Ok(())
    });
}
