//! Wrapping a stock module, or cutting its batch, does not change its result.

use std::cell::OnceCell;
use std::rc::Rc;

use candle_nn::VarBuilder;

use super::*;

type Terms = fn(&Tensor) -> candle_core::Result<Tensor>;

/// Into how many pieces the least budget cuts a batch whose loss is `stages`, each a module, in turn.
fn pieces(stages: &[Terms]) -> Result<usize> {
    let mut p = Parameters::new();
    let wide = Foreign::new(&mut p, "wide", |vb| {
        let up = candle_nn::linear(8, 2048, vb.pp("up"))?;
        let down = candle_nn::linear(2048, 8, vb.pp("down"))?;
        Ok(move |x: &Tensor| x.apply(&up)?.tanh()?.apply(&down))
    })?;
    let mut blocks = vec![wide.block(["x"], ["x"])];
    for (index, &stage) in stages.iter().enumerate() {
        blocks.push(Foreign::new(&mut p, &format!("stage{index}"), move |_| Ok(stage))?.block(["x"], ["x"]));
    }
    blocks.push(Block::new("loss", ["x"], [], |cx, [x]| cx.add_loss(x).map(|()| [])));
    let model = Model::new(p, ["x"], blocks)?.micro_batches(0);
    let builder = Trainer::builder(model, Batch::new([values(&[512, 8])?]));
    Ok(builder.mode(Mode::Checkpoint).budget(Budget::Minimum).plan()?.micro_batches())
}

#[test]
fn a_batch_is_cut_only_if_its_loss_adds_up() {
    alone(|| {
        let adding: [&[Terms]; 3] = [
            &[|x| x.sqr()?.sum(1)],
            &[|x| x.sqr()?.sum_all()],
            &[|x| x.t()?.contiguous(), |x| x.sqr()?.sum(0)],
        ];
        for (index, stages) in adding.into_iter().enumerate() {
            assert!(pieces(stages)? > 1, "{index}");
        }
        let mixing: [&[Terms]; 9] = [
            &[|x| x.matmul(&x.t()?)?.log_sum_exp(1)?.sum_all()],
            &[|x| x.sqr()?.mean_all()],
            &[|x| x.sqr()?.sum_all(), |x| x.sqrt()],
            &[|x| x.sqr()?.sum_all()? + 1.0],
            &[|x| x.sqr()?.sum(1)? / x.dim(0)? as f64],
            &[|x| x.sqr()?.sum(1)?.broadcast_add(&(x.mean_all()? * 1e-3)?)],
            // No pair of a few made-up rows sets this hinge off.
            &[|x| (x.matmul(&x.t()?)? - 1e3)?.relu()?.sum(1)],
            &[|x| x.t()?.contiguous(), |x| x.broadcast_sub(&x.mean_keepdim(1)?)?.sqr()?.sum(0)],
            &[|x| x.reshape((512, 8))?.sqr()?.sum(1)],
        ];
        for (index, stages) in mixing.into_iter().enumerate() {
            assert_eq!(pieces(stages)?, 1, "{index}");
        }
        Ok(())
    });
}

#[test]
fn a_penalty_on_the_weights_is_not_counted_once_for_each_piece() {
    alone(|| {
        let first_loss = |budget: Budget| {
            let mut p = Parameters::new();
            let layer = Foreign::function(&mut p, "layer", |vb| {
                let layer = candle_nn::linear(8, 2048, vb)?;
                Ok(move |x: &[Tensor], _| {
                    Ok(vec![x[0].apply(&layer)?.sqr()?.mean(1)?, layer.weight().sqr()?.sum_all()?])
                })
            })?;
            let block = Block::new("loss", ["x"], [], move |cx, [x]| {
                layer.call(cx, vec![x])?.into_iter().try_for_each(|terms| cx.add_loss(terms)).map(|()| [])
            });
            let batch = Batch::new([values(&[512, 8])?]);
            let builder = Trainer::builder(Model::new(p, ["x"], [block])?.micro_batches(0), batch.clone());
            builder.mode(Mode::Checkpoint).budget(budget).build()?.step(&batch).map(|step| step.loss)
        };
        assert_eq!(first_loss(Budget::Minimum)?, first_loss(Bytes::gib(1).into())?);
        Ok(())
    });
}

#[test]
fn a_mask_is_not_taken_for_a_batch_whatever_its_size() {
    alone(|| {
        for (rows, pairwise) in [(6, false), (12, false), (24, false), (5, false), (24, true)] {
            let mut p = Parameters::new();
            let masked = Foreign::function(&mut p, "masked", move |vb| {
                let layer = candle_nn::linear(8, 8, vb)?;
                Ok(move |x: &[Tensor], _| {
                    let hidden = x[0].apply(&layer)?;
                    let mixed = if pairwise {
                        x[1].matmul(&hidden.mean(1)?)?
                    } else {
                        attend(&hidden, 2, Some(&x[1]))?.mean(1)?
                    };
                    Ok(vec![mixed])
                })
            })?;
            let blocks = [masked.block(["x", "mask"], ["x"]), classifier(&mut p, "head", 8)?];
            let batch = Batch::new([values(&[rows, 24, 8])?, causal_mask(24)?, labels(rows)?]);
            let mut trainer =
                Trainer::builder(Model::new(p, ["x", "mask", "y"], blocks)?, batch.clone()).build()?;
            assert!(trainer.step(&batch)?.loss.is_finite());
        }
        Ok(())
    });
}

/// A frozen layer over the steps of `[6,8,8]`, and then perhaps one of Candle's fused norms, which cut its graph.
fn mixer(arrange: Terms, normed: bool) -> Result<TrainerBuilder> {
    let mut p = Parameters::new();
    let mixer = Foreign::new(&mut p, "mixer", move |vb| {
        let layer = candle_nn::linear(8, 8, vb.pp("layer"))?;
        let norm = normed.then(|| candle_nn::layer_norm(8, 1e-5, vb.pp("norm"))).transpose()?;
        Ok(move |x: &Tensor| arrange(x)?.apply(&layer)?.apply(&norm.as_ref())?.mean(1))
    })?;
    let blocks = [mixer.block(["x"], ["x"]), classifier(&mut p, "head", 8)?];
    let batch = Batch::new([values(&[6, 8, 8])?, labels(6)?]);
    Ok(Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch).freeze("mixer"))
}

#[test]
fn a_transposed_operand_is_refused_in_a_frozen_block_too() {
    alone(|| {
        let wrong =
            [mixer(|x| x.t(), false)?, mixer(|x| x.t(), false)?.audit(false), mixer(|x| x.t(), true)?];
        for builder in wrong {
            let message = builder.build().unwrap_err().to_string();
            assert!(message.contains("`mixer`") && message.contains("contiguous"), "{message}");
        }
        // A sequence along the first dimension also has later rows that depend on the first.
        for arrange in
            [(|x| x.t()?.contiguous()) as Terms, |x| x.flatten_from(1)?.cumsum(0)?.reshape(x.shape())]
        {
            mixer(arrange, true)?.build()?;
        }
        Ok(())
    });
}

/// A layer that has a bias if its weights do, and that takes its matrix under either of two names.
fn adaptable(vb: VarBuilder) -> candle_core::Result<candle_nn::Linear> {
    let name = if vb.contains_tensor("kernel") { "kernel" } else { "weight" };
    let bias = vb.contains_tensor("bias").then(|| vb.get(4, "bias")).transpose()?;
    Ok(candle_nn::Linear::new(vb.get((4, 8), name)?, bias))
}

#[test]
fn contains_tensor_answers_for_the_starting_weights() {
    alone(|| {
        let batch = Batch::new([values(&[8, 8])?]);
        let builder = || {
            let mut p = Parameters::new();
            let model = [loss(Foreign::new(&mut p, "layer", adaptable)?)];
            Ok::<_, Error>(Trainer::builder(Model::new(p, ["x"], model)?, batch.clone()))
        };
        let fresh = builder()?.build()?;
        assert!(fresh.tensor("layer.weight").is_ok() && fresh.tensor("layer.bias").is_err());
        drop(fresh);

        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("model.safetensors");
        let kernel = values(&[4, 8])?;
        let bias = Tensor::full(3f32, 4, &Device::Cpu)?;
        candle_core::safetensors::save(
            &[("layer.kernel", kernel.clone()), ("layer.bias", bias)].into(),
            &file,
        )?;
        let mut loaded = builder()?.weights(&file).build()?;
        let expected = values(&[8, 8])?.matmul(&kernel.t()?)?.sum_all()?.to_scalar::<f32>()? / 8.0 + 12.0;
        assert!((loaded.step(&batch)?.loss - f64::from(expected)).abs() < 1e-4);
        assert!(loaded.tensor("layer.weight").is_err());

        let saved = loaded.save_checkpoint(folder.path().join("run"))?;
        assert_eq!(builder()?.resume(saved).build()?.step(&batch)?, loaded.step(&batch)?);
        Ok(())
    });
}

#[test]
fn a_value_from_an_earlier_pass_is_an_error_that_names_the_block() {
    type Use = fn(&mut Context, Value, Value) -> Result<Value>;
    let uses: [Use; 4] = [
        |cx, x, stale| cx.add(x, stale),
        |_, _, stale| Ok(stale),
        |cx, _, stale| cx.reshape(stale, &[8, 8]),
        |cx, x, stale| cx.concat_last(vec![stale]).and_then(|stale| cx.add(x, stale)),
    ];
    alone(|| {
        for (use_it, has_gradient) in uses.into_iter().flat_map(|one| [(one, false), (one, true)]) {
            let mut p = Parameters::new();
            let layer = Linear::new(&mut p, "layer", 8, 8)?;
            let kept = Rc::new(OnceCell::new());
            let keeper = Block::new("keeper", ["x"], ["x"], move |cx, [x]| {
                let x = layer.forward(cx, x)?;
                let fresh = if has_gradient { x.clone() } else { cx.zeros(&[8, 8])? };
                Ok([use_it(cx, x, kept.get_or_init(|| fresh).clone())?])
            });
            let blocks = [keeper, classifier(&mut p, "head", 8)?];
            let builder = Trainer::builder(
                Model::new(p, ["x", "y"], blocks)?,
                Batch::new([values(&[8, 8])?, labels(8)?]),
            );
            for _ in 0..2 {
                let message = builder.clone().build().unwrap_err().to_string();
                assert!(message.contains("`keeper`") && message.contains("earlier pass"), "{message}");
            }
        }
        Ok(())
    });
}
