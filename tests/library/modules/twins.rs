//! The twins in a trainer, and what the audit says of Candle's own layers.

use std::cell::Cell;
use std::rc::Rc;

use candle_nn::{Module, VarBuilder};

use super::*;

/// Three residual blocks on `[B,4,8]`. If `time_major`, their dropout sees the rows second.
fn dropping(time_major: bool) -> Result<TrainerBuilder> {
    let mut p = Parameters::new();
    let mut blocks = Vec::new();
    for name in ["a", "b", "c"] {
        let layer = Foreign::new(&mut p, name, move |vb| {
            let norm = nn::layer_norm(8, 1e-5, vb.pp("norm"))?;
            let up = nn::linear(8, 512, vb.pp("up"))?;
            let down = nn::linear(512, 8, vb.pp("down"))?;
            let arrange = move |x: Tensor| if time_major { x.transpose(0, 1)?.contiguous() } else { Ok(x) };
            Ok(nn::func_t(move |x, training| {
                let hidden =
                    nn::Dropout::new(0.3).forward(&arrange(x.apply(&norm)?.apply(&up)?)?, training)?;
                x + arrange(hidden)?.apply(&down)?
            }))
        })?;
        blocks.push(layer.block(["x"], ["x"]));
    }
    blocks.push(loss(Foreign::new(&mut p, "square", |_| Ok(|x: &Tensor| x.sqr()?.mean((1, 2))))?));
    let model = Model::new(p, ["x"], blocks)?.micro_batches(0);
    Ok(Trainer::builder(model, Batch::new([values(&[201, 4, 8])?])))
}

#[test]
fn the_twin_of_dropout_repeats_when_recomputed_and_does_not_depend_on_the_cut() {
    alone(|| {
        let batch = Batch::new([values(&[201, 4, 8])?]);
        let two_steps = |builder: TrainerBuilder| {
            let mut trainer =
                builder.optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(1e-9)).build()?;
            Ok::<_, Error>(([trainer.step(&batch)?, trainer.step(&batch)?], trainer.plan().clone()))
        };
        let (plain, _) = two_steps(dropping(false)?.mode(Mode::Baseline))?;
        assert!((plain[0].loss / plain[1].loss - 1.0).abs() > 1e-4, "each step has its own masks");

        let (recomputed, plan) = two_steps(dropping(false)?.mode(Mode::Checkpoint))?;
        assert!(plan.blocks()[0].forward_passes() > 1 && plan.micro_batches() == 1);
        assert_eq!(recomputed, plain);

        let (cut, plan) = two_steps(dropping(false)?.mode(Mode::Checkpoint).budget(Budget::Minimum))?;
        assert!(plan.micro_batches() > 1);
        for (cut, plain) in cut.iter().zip(plain) {
            assert!((cut.loss / plain.loss - 1.0).abs() < 1e-6, "{cut:?} {plain:?}");
            assert!((cut.gradient_norm / plain.gradient_norm - 1.0).abs() < 1e-5, "{cut:?} {plain:?}");
        }
        assert_eq!(dropping(true)?.mode(Mode::Checkpoint).budget(Budget::Minimum).plan()?.micro_batches(), 1);
        Ok(())
    });
}

/// A trained layer, the module `subject` on `[6,2,5,4]`, and a loss.
fn around<M: Module + 'static>(
    subject: impl Fn(VarBuilder) -> candle_core::Result<M> + 'static,
) -> Result<TrainerBuilder> {
    let mut p = Parameters::new();
    let blocks = [
        Foreign::new(&mut p, "first", |vb| nn::linear(4, 4, vb))?.block(["x"], ["x"]),
        Foreign::new(&mut p, "subject", subject)?.block(["x"], ["x"]),
        Block::new("loss", ["x"], [], |cx, [x]| cx.add_loss(x).map(|()| [])),
    ];
    Ok(Trainer::builder(Model::new(p, ["x"], blocks)?, Batch::new([values(&[6, 2, 5, 4])?])))
}

#[test]
fn the_audit_names_the_twin_that_fits_the_fault_and_no_other() {
    alone(|| {
        let normed = |vb: VarBuilder| {
            let layer = nn::linear(4, 4, vb.pp("layer"))?;
            Ok(nn::seq().add(layer).add(candle_nn::rms_norm(4, 1e-5, vb.pp("norm"))?))
        };
        let unused = |vb: VarBuilder| nn::linear(4, 4, vb).map(|_| |x: &Tensor| x.tanh());
        let hints =
            ["nn::{LayerNorm", "nn::ops::softmax_last_dim", "nn::max_pool2d", "nn::avg_pool2d", "freeze it"];
        let faulty = [
            around(normed)?,
            around(|_| Ok(|x: &Tensor| x + candle_nn::ops::softmax_last_dim(x)?))?,
            around(|_| Ok(|x: &Tensor| x.tanh()?.max_pool2d(2)?.sqr()))?,
            around(|_| Ok(|x: &Tensor| x.avg_pool2d(2)))?,
            around(unused)?,
        ];
        for (builder, fitting) in faulty.into_iter().zip(hints) {
            let message = builder.clone().build().unwrap_err().to_string();
            assert!(hints.iter().all(|&hint| message.contains(hint) == (hint == fitting)), "{message}");
            assert!(builder.clone().skip_audit("first").build().is_err());
            builder.skip_audit("subject").build()?;
        }

        let overlapping = around(|_| Ok(|x: &Tensor| x.max_pool2d_with_stride(3, 2)))?;
        let message = overlapping.build().unwrap_err().to_string();
        assert!(message.contains("nn::max_pool2d_with_stride"), "{message}");

        let mended = around(|vb| {
            let norm = nn::rms_norm(4, 1e-5, vb)?;
            Ok(move |x: &Tensor| {
                let x = (x + nn::ops::softmax_last_dim(&x.apply(&norm)?)?)?;
                nn::max_pool2d(&x, 2)? + nn::avg_pool2d(&x, 2)?
            })
        })?;
        assert!(mended.clone().skip_audit("nothing").build().unwrap_err().to_string().contains("subject"));
        mended.build().map(drop)
    });
}

#[test]
fn the_audits_passes_do_not_grow_with_the_tensors_and_it_still_finds_a_faint_one_that_is_wrong() {
    alone(|| {
        // The last of 40 tensors has a thousandth of the others' effect, and `share` of its gradient.
        let passes = |share: f64, narrow: bool| {
            let count = Rc::new(Cell::new(0));
            let counter = count.clone();
            let builder = around(move |vb| {
                counter.update(|count| count + 1);
                let layers = (0..20).map(|index| nn::linear(4, 4, vb.pp(index)));
                let mut layers = layers.collect::<candle_core::Result<Vec<_>>>()?;
                let bias = layers.pop().and_then(|last| {
                    layers.push(nn::Linear::new(last.weight().clone(), None));
                    last.bias().cloned()
                });
                let bias = bias.unwrap();
                let faint = (((&bias * share)? + (bias.detach() * (1.0 - share))?)? * 1e-3)?;
                Ok(move |x: &Tensor| {
                    let sum =
                        layers.iter().try_fold(x.clone(), |sum, layer| sum + x.apply(layer)?.tanh()?)?;
                    let sum = if narrow { sum.to_dtype(DType::F32)?.to_dtype(x.dtype())? } else { sum };
                    sum.broadcast_add(&faint)
                })
            })?;
            builder.clone().plan()?;
            count.set(0);
            builder.build().map(|_| count.get())
        };
        for narrow in [false, true] {
            let passes = passes(1.0, narrow)?;
            assert!(passes < 25, "{passes}");
        }
        let message = passes(0.9, false).unwrap_err().to_string();
        assert!(message.contains("the gradient of `subject.19.bias` is wrong"), "{message}");
        Ok(())
    });
}

#[test]
fn the_audit_points_candles_conv1d_to_its_twin_which_passes() {
    alone(|| {
        let stock = around(|vb| {
            let conv = candle_nn::conv1d(10, 3, 2, Default::default(), vb)?;
            Ok(move |x: &Tensor| x.flatten(1, 2)?.apply(&conv))
        })?;
        let message = stock.build().unwrap_err().to_string();
        assert!(
            message.contains("`subject.weight` is wrong") && message.contains("nn::{Conv1d"),
            "{message}"
        );
        let twin = around(|vb| {
            let conv = nn::conv1d(10, 3, 2, Default::default(), vb)?;
            Ok(move |x: &Tensor| x.flatten(1, 2)?.apply(&conv))
        })?;
        twin.build().map(drop)
    });
}

/// Attention over a table of `words`, which leaves out both the id 0 and what a mask hides.
fn attending(words: usize, softmax: fn(&Tensor) -> candle_core::Result<Tensor>) -> Result<TrainerBuilder> {
    let mut p = Parameters::new();
    let attention = Foreign::function(&mut p, "attention", move |vb| {
        let table = nn::embedding(words, 4, vb)?;
        Ok(move |inputs: &[Tensor], _| {
            let x = inputs[0].apply(&table)?;
            let seen = (inputs[0].ne(0u32)?.to_dtype(x.dtype())? * inputs[1].to_dtype(x.dtype())?)?;
            let scores = x.matmul(&x.t()?)?.broadcast_add(&seen.affine(1e4, -1e4)?.unsqueeze(1)?)?;
            Ok(vec![softmax(&scores)?.matmul(&x)?])
        })
    })?;
    let blocks =
        [attention.block(["ids", "mask"], ["x"]), loss(Foreign::new(&mut p, "square", |_| Ok(Tensor::sqr))?)];
    let ones = Tensor::ones((8, 6), DType::U32, &Device::Cpu)?;
    Ok(Trainer::builder(Model::new(p, ["ids", "mask"], blocks)?, Batch::new([ones.clone(), ones])))
}

#[test]
fn the_audit_varies_ids_within_their_table_and_so_finds_a_cut_in_attention() {
    alone(|| {
        for words in [3, 5, 1000] {
            let message =
                attending(words, candle_nn::ops::softmax_last_dim)?.build().unwrap_err().to_string();
            assert!(message.contains("nn::ops::softmax_last_dim"), "{message}");
            attending(words, nn::ops::softmax_last_dim)?.build()?;
        }
        Ok(())
    });
}

#[test]
fn the_audit_never_advises_freezing_while_a_gradient_is_cut() {
    alone(|| {
        // A softmax does not change with a shift, so no slope shows that this weight is read.
        let builder = around(|vb| {
            let [_, shift] = [vb.get(1, "unused")?, vb.get(1, "shift")?];
            Ok(move |x: &Tensor| candle_nn::ops::softmax_last_dim(&x.broadcast_add(&shift)?))
        })?;
        let message = builder.build().unwrap_err().to_string();
        assert!(
            message.contains("`subject.shift`") && message.contains("nn::ops::softmax_last_dim"),
            "{message}"
        );
        assert!(!message.contains("freeze"), "{message}");
        Ok(())
    });
}

#[test]
fn a_module_that_needs_positive_inputs_is_audited_on_them() {
    alone(|| {
        let halved = around(|_| Ok(|x: &Tensor| x.log()? + x.detach().log()?))?;
        assert!(halved.build().unwrap_err().to_string().contains("input 0 of `subject` is wrong"));
        Ok(())
    });
}
