//! Candle's own modules in a trainer: their results, their audit and their plans. These tests run on any system.

use std::cell::RefCell;

use candle_core::{DType, Device, Tensor};
use candle_nn::{Module, ModuleT, VarBuilder, VarMap};
use ckpt_train::layers::{Foreign, Linear};
use ckpt_train::*;

use crate::alone::alone;

fn batch(rows: usize, width: usize) -> Result<Batch> {
    let [inputs, labels] = tensors(rows, width)?;
    Ok(Batch::new([inputs, labels]))
}

fn tensors(rows: usize, width: usize) -> Result<[Tensor; 2]> {
    let inputs =
        Tensor::arange(0f32, (rows * width) as f32, &Device::Cpu)?.sqr()?.sin()?.reshape((rows, width))?;
    Ok([inputs, Tensor::from_iter((0..rows as u32).map(|row| row % 3), &Device::Cpu)?])
}

/// Unmodified candle-nn layers.
struct Stock(candle_nn::Linear, candle_nn::BatchNorm);

impl Stock {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self(
            candle_nn::linear_no_bias(8, 8, vb.pp("linear"))?,
            candle_nn::batch_norm(8, 1e-5, vb.pp("norm"))?,
        ))
    }
}

impl ModuleT for Stock {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        x + self.1.forward_t(&self.0.forward(x)?, train)?.tanh()?
    }
}

#[test]
fn candle_layers_in_a_recomputed_chain_train_as_under_candles_own_autograd() {
    alone(|| {
        let (mut p, mut blocks) = (Parameters::new(), Vec::new());
        for name in ["a", "b", "c", "d"] {
            let layer = Foreign::new(&mut p, name, Stock::new)?;
            blocks.push(Block::new(name, ["x"], ["x"], move |cx, [x]| Ok([layer.forward(cx, x)?])));
        }
        let head = Linear::new(&mut p, "head", 8, 3)?;
        blocks.push(Block::new("head", ["x", "y"], [], move |cx, [x, y]| {
            head.cross_entropy(cx, x, y, None).map(|()| [])
        }));
        let mut trainer = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch(2000, 8)?)
            .optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(0.5))
            .mode(Mode::Checkpoint)
            .build()?;
        assert!(trainer.plan().blocks().iter().any(|block| block.forward_passes() > 1));

        let (mut variables, file) = (VarMap::new(), tempfile::NamedTempFile::new().unwrap());
        let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
        let (stock, head) = (
            ["a", "b", "c", "d"].map(|name| Stock::new(vb.pp(name)).unwrap()),
            candle_nn::linear(8, 3, vb.pp("head"))?,
        );
        trainer.save_weights(file.path())?;
        variables.load(file.path())?;
        let mut sgd: candle_nn::SGD = candle_nn::Optimizer::new(variables.all_vars(), 0.5)?;
        let loss = |rows, train| {
            let [x, y] = tensors(rows, 8).unwrap();
            candle_nn::loss::cross_entropy(
                &head.forward(&stock.iter().try_fold(x, |x, layer| layer.forward_t(&x, train))?)?,
                &y,
            )
        };
        for rows in [2000, 37] {
            let expected = loss(rows, true)?;
            candle_nn::Optimizer::backward_step(&mut sgd, &expected)?;
            assert!(
                (trainer.step(&batch(rows, 8)?)?.loss - f64::from(expected.to_scalar::<f32>()?)).abs() < 1e-4
            );
        }
        for (name, expected) in variables.data().lock().unwrap().iter() {
            let distance =
                (trainer.tensor(name)? - expected.as_tensor())?.abs()?.max_all()?.to_scalar::<f32>()?;
            assert!(distance < 1e-4, "{name} is off by {distance}");
        }
        assert!(
            (trainer.evaluate(&batch(50, 8)?)?.loss() - f64::from(loss(50, false)?.to_scalar::<f32>()?))
                .abs()
                < 1e-4
        );
        Ok(())
    });
}

/// Sixteen blocks that keep 4 MiB each. The first also takes `hidden` bytes that sizing cannot see.
fn hoarder(hidden: usize) -> Result<TrainerBuilder> {
    let (mut p, hoard) = (Parameters::new(), RefCell::new(Vec::new()));
    let layer = Linear::new(&mut p, "layer", 16, 16)?;
    let mut blocks = vec![Block::new("first", ["x"], ["x"], move |_, [x]| {
        // Only in a real step is the 4 MiB batch allocated.
        if hoard.borrow().is_empty() && Allocator::allocated() > Bytes::mib(4) {
            hoard.replace(vec![1u8; hidden]);
        }
        Ok([x])
    })];
    blocks.extend((0..16).map(|index| {
        Block::new(format!("layer.{index}"), ["x"], ["x"], move |cx, [x]| {
            Ok([layer.forward(cx, x).and_then(|x| cx.tanh(x))?])
        })
    }));
    blocks.push(Block::new("loss", ["x", "y"], [], |cx, [x, y]| cx.cross_entropy(x, y, None).map(|()| [])));
    let outline = |dims: &[usize], dtype| Tensor::zeros((), dtype, &Device::Cpu)?.broadcast_as(dims);
    let largest = Batch::new([outline(&[1 << 16, 16], DType::F32)?, outline(&[1 << 16], DType::U32)?]);
    Ok(Trainer::builder(Model::new(p, ["x", "y"], blocks)?, largest).mode(Mode::Checkpoint))
}

#[test]
fn a_warm_up_that_heads_past_its_prediction_plans_again_within_the_budget() {
    alone(|| {
        let budget = hoarder(0)?.mode(Mode::Baseline).plan()?.predicted_peak() + Bytes::mib(1);
        let builder = hoarder(30 << 20)?.budget(budget);
        assert!(builder.clone().plan()?.blocks().iter().all(|block| block.forward_passes() == 1));

        let mut trainer = builder.build()?;
        assert!(trainer.plan().blocks().iter().any(|block| block.forward_passes() > 1));
        assert!(trainer.step(&batch(1 << 16, 16)?)?.loss.is_finite());
        assert!(trainer.peak() <= budget, "{} is over {budget}", trainer.peak());
        Ok(())
    });
}

#[test]
fn a_wrongly_built_model_is_an_error_that_names_the_block() {
    alone(|| {
        let mut p = Parameters::new();
        let layer = Linear::new(&mut p, "layer", 5, 3)?;
        let block = |input| {
            Block::new("head", [input, "y"], [], move |cx, [x, y]| {
                layer.cross_entropy(cx, x, y, None).map(|()| [])
            })
        };
        let message = Model::new(p.clone(), ["x", "y"], [block("z")]).unwrap_err().to_string();
        assert_eq!(message, "block `head` reads `z`, which no input or earlier block writes");
        let stranger =
            Trainer::builder(Model::new(Parameters::new(), ["x", "y"], [block("x")])?, batch(2, 5)?);
        assert!(stranger.plan().unwrap_err().to_string().contains("declared on other Parameters"));
        let message = Trainer::builder(Model::new(p, ["x", "y"], [block("x")])?, batch(2, 4)?)
            .plan()
            .unwrap_err()
            .to_string();
        assert_eq!(
            message,
            "in block `head`: `layer.weight` has shape [3, 5], so it cannot take an input of shape [2, 4]"
        );
        Ok(())
    });
}

/// A trained layer, `subject` on `[rows, 2, 4, 4]`, and a loss.
fn around(subject: impl FnOnce(&mut Parameters) -> Result<Foreign>, rows: usize) -> Result<TrainerBuilder> {
    let mut p = Parameters::new();
    let (first, subject) = (Linear::new(&mut p, "first", 8, 32)?, subject(&mut p)?);
    let blocks = [
        Block::new("first", ["x"], ["x"], move |cx, [x]| {
            let dims = [x.dims()[0], 2, 4, 4];
            Ok([first.forward(cx, x).and_then(|x| cx.reshape(x, &dims))?])
        }),
        subject.block(["x"], ["x"]),
        Block::new("loss", ["x", "y"], [], |cx, [x, y]| {
            let dims = [x.dims()[0], x.dims()[1..].iter().product()];
            cx.reshape(x, &dims).and_then(|x| cx.cross_entropy(x, y, None)).map(|()| [])
        }),
    ];
    Ok(Trainer::builder(Model::new(p, ["x", "y"], blocks)?.micro_batches(0), batch(rows, 8)?))
}

type Step = fn(&Tensor) -> candle_core::Result<Tensor>;

/// `x + step(linear(x))`, or just `step(x)`.
fn wrapping(name: &str, step: Step, residual: bool) -> Result<TrainerBuilder> {
    let build = move |vb: VarBuilder| {
        let linear = residual.then(|| candle_nn::linear(4, 4, vb)).transpose()?;
        Ok(move |x: &Tensor| linear.as_ref().map_or_else(|| step(x), |linear| x + step(&linear.forward(x)?)?))
    };
    around(|p| Foreign::new(p, name, build), 8)
}

#[test]
fn the_audit_catches_the_gradients_that_candle_gets_wrong() {
    alone(|| {
        let softmax: Step = candle_nn::ops::softmax_last_dim;
        let cases = [
            (
                around(|p| Foreign::new(p, "bad", |vb| candle_nn::layer_norm(4, 1e-5, vb)), 8)?,
                "layer_norm_slow",
            ),
            (wrapping("bad", softmax, true)?, "`bad.weight` affects the output but gets no gradient"),
            (
                wrapping("bad", |x| x + candle_nn::ops::softmax_last_dim(x)?, false)?,
                "input 0 of `bad` is wrong",
            ),
            (wrapping("bad", |x| x.max_pool2d(2), false)?, "Context::max_pool"),
        ];
        for (builder, advice) in cases {
            let message = builder.clone().build().unwrap_err().to_string();
            assert!(
                message.starts_with("in block `bad`: the gradient audit failed") && message.contains(advice),
                "{message}"
            );
            builder.audit(false).build()?;
        }
        Ok(())
    });
}

#[test]
fn the_audit_passes_sound_blocks_whatever_their_weights() {
    alone(|| {
        // The audit's weights follow from their names. A fixed type keeps it from working in f64.
        for (seed, fixed_type) in (0..150).flat_map(|seed| [(seed, false), (seed, true)]) {
            let build = move |vb: VarBuilder| {
                let config = candle_nn::Conv2dConfig { padding: 1, ..Default::default() };
                let (conv, norm) = (
                    candle_nn::conv2d(2, 3, 3, config, vb.pp("conv"))?,
                    candle_nn::batch_norm(3, 1e-5, vb.pp("norm"))?,
                );
                let (up, down) =
                    (candle_nn::linear(4, 9, vb.pp("up"))?, candle_nn::linear(9, 4, vb.pp("down"))?);
                Ok(candle_nn::func_t(move |x, train| {
                    let x = if fixed_type { x.to_dtype(DType::F32)? } else { x.clone() };
                    let x = down
                        .forward(&up.forward(&norm.forward_t(&conv.forward(&x)?, train)?.relu()?)?.relu()?)?;
                    candle_nn::ops::softmax(&x, 3)? + x.relu()?
                }))
            };
            around(|p| Foreign::new(p, &format!("sound{seed}"), build), 8)?.mode(Mode::Baseline).build()?;
        }
        Ok(())
    });
}

#[test]
fn a_block_with_stock_dropout_is_never_recomputed_or_cut_and_the_plan_says_why() {
    alone(|| {
        let plan = |rate: f32| {
            let build = move |_: VarBuilder| {
                Ok(candle_nn::func_t(move |x, train| {
                    candle_nn::Dropout::new(rate).forward(&x.tanh()?, train)
                }))
            };
            around(|p| Foreign::new(p, "drop", build), 50_000)?.budget(Budget::Minimum).plan()
        };
        let (steady, random) = (plan(0.0)?, plan(0.05)?);
        assert!(steady.micro_batches() > 1 && steady.blocks()[1].note().is_none());
        assert_eq!((random.micro_batches(), random.blocks()[1].forward_passes()), (1, 1));
        assert!(random.blocks()[1].note().unwrap().contains("Context::dropout"));
        Ok(())
    });
}

#[test]
fn micro_batches_never_cut_a_module_that_mixes_rows() {
    alone(|| {
        let centre = |_: VarBuilder| Ok(|x: &Tensor| x.broadcast_sub(&x.mean_keepdim(0)?));
        let builders = [
            around(|p| Foreign::new(p, "centre", centre), 50_000)?,
            around(|p| Foreign::new(p, "norm", |vb| candle_nn::batch_norm(2, 1e-5, vb)), 50_000)?,
        ];
        for builder in builders {
            assert_eq!(builder.budget(Budget::Minimum).plan()?.micro_batches(), 1);
        }
        Ok(())
    });
}

/// Two functions that share a layer, with several inputs and outputs, and a squared error.
fn regression(half: bool) -> Result<Model> {
    let mut p = Parameters::new();
    let fork = Foreign::function(&mut p, "", |vb| {
        let layer = candle_nn::linear(8, 8, vb.pp("shared"))?;
        Ok(move |x: &[Tensor], _| {
            Ok(vec![layer.forward(&x[0])?.tanh()?, layer.forward(&x[0].neg()?)?.narrow(1, 2, 3)?])
        })
    })?;
    let error = Foreign::function(&mut p, "", |vb| {
        let layer = candle_nn::linear(8, 8, vb.pp("shared"))?;
        Ok(move |x: &[Tensor], _| {
            Ok(vec![(layer.forward(&x[0])?.narrow(1, 0, 3)? - &x[1])?.sqr()?.sum_all()?])
        })
    })?;
    let fork = if half { fork.allow_half() } else { fork };
    let loss = Block::new("loss", ["a", "b"], [], move |cx, [a, b]| {
        error.call(cx, vec![a, b])?.into_iter().try_for_each(|term| cx.add_loss(term)).map(|()| [])
    });
    Model::new(p, ["x"], [Block::variadic("fork", ["x"], ["a", "b"], move |cx, x| fork.call(cx, x)), loss])
}

#[test]
fn functions_of_several_tensors_with_shared_weights_and_their_own_loss_match_candle() {
    alone(|| {
        let [x, _] = tensors(20, 8)?;
        let batch = Batch::new([x.clone()]);
        for (mode, half, tolerance) in
            [(Mode::Baseline, false, 1e-5), (Mode::Amp, false, 5e-3), (Mode::Amp, true, 1e-2)]
        {
            let builder = Trainer::builder(regression(half)?, batch.clone()).mode(mode).half(Half::F16);
            let mut trainer =
                builder.optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(1.0)).build()?;
            let [weight, bias] = ["shared.weight", "shared.bias"]
                .map(|name| candle_core::Var::from_tensor(&trainer.tensor(name).unwrap()).unwrap());
            let layer = candle_nn::Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone()));
            let difference = layer.forward(&layer.forward(&x)?.tanh()?)?.narrow(1, 0, 3)?
                - layer.forward(&x.neg()?)?.narrow(1, 2, 3)?;
            let loss = (difference?.sqr()?.sum_all()? / 20.0)?;
            let expected = (weight.as_tensor() - loss.backward()?.get(&weight).unwrap())?;

            let step =
                std::iter::repeat_with(|| trainer.step(&batch).unwrap()).find(|step| !step.skipped).unwrap();
            assert!((step.loss / f64::from(loss.to_scalar::<f32>()?) - 1.0).abs() < tolerance);
            let distance =
                (trainer.tensor("shared.weight")? - expected)?.abs()?.max_all()?.to_scalar::<f32>()?;
            assert!(f64::from(distance) < tolerance, "{mode}: off by {distance}");
        }
        Ok(())
    });
}

#[test]
fn a_resumed_trainer_goes_on_bit_for_bit() {
    alone(|| {
        let (run, batch) = (tempfile::tempdir().unwrap(), Batch::new([tensors(20, 8)?[0].clone()]));
        let builder = Trainer::builder(regression(false)?, batch.clone())
            .optimizer(Optimizer::new(OptimizerKind::Adam));
        let mut first = builder.clone().build()?;
        for _ in 0..2 {
            first.step(&batch)?;
            first.save_checkpoint(run.path())?;
        }
        let mut second = builder.seed(9).resume(run.path()).build()?;
        assert_eq!(second.steps(), 2);
        for _ in 0..2 {
            assert_eq!(first.step(&batch)?, second.step(&batch)?);
        }
        Ok(())
    });
}

#[test]
fn a_module_too_large_for_the_budget_is_refused_before_it_is_probed() {
    alone(|| {
        let huge = |vb: VarBuilder| {
            Ok(candle_nn::seq().add(candle_nn::linear(4, 1 << 24, vb)?).add_fn(|x| x.mean(3)))
        };
        let refusal =
            around(|p| Foreign::new(p, "huge", huge), 8)?.budget(Bytes::mib(200)).build().unwrap_err();
        assert!(matches!(&refusal, Error::Budget(cause) if cause.message.contains("`huge`")), "{refusal}");
        assert!(
            around(|p| Foreign::new(p, "none", |_| Ok(|x: &Tensor| x.neg())), 8)?.build()?.peak()
                < Bytes::mib(200)
        );
        Ok(())
    });
}
