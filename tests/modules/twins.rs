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
