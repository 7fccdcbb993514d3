//! With no count given, each loss is PyTorch's mean.

use std::ops::Range;

use candle_core::Var;
use ckpt_train::layers::CrossEntropy;

use super::open::distance;
use super::*;

const ROWS: usize = 512;
const STEPS: usize = 3;
/// The targets' weights add up to no whole number. The last class is ignored.
const WEIGHTS: [f32; 4] = [0.01, 0.7, 2.3, 5.0];

/// Sorted, so that no piece has the whole batch's share of each class, and the last rows have no targets.
fn tensors(rows: Range<usize>) -> Result<[Tensor; 2]> {
    let count = ROWS * STEPS;
    let targets =
        Tensor::from_iter((0..count).map(|at| (4 * at * at / (count * count)) as u32), &Device::Cpu)?;
    let own = |all: Tensor| all.narrow(0, rows.start, rows.len());
    Ok([own(values(&[ROWS, STEPS, 8])?)?, own(targets.reshape((ROWS, STEPS))?)?])
}

/// A weighted cross-entropy; `with_others`, a plain one and a squared error too.
fn model(with_others: bool) -> Result<Model> {
    let mut p = Parameters::new();
    let wide = Linear::without_bias(&mut p, "wide", 8, 1024)?;
    let head = Linear::without_bias(&mut p, "head", 1024, 4)?;
    let weighted = CrossEntropy::new().class_weights(&WEIGHTS).ignore(3);
    let blocks = [
        Block::new("body", ["x", "y"], ["logits"], move |cx, [x, y]| {
            let x = wide.forward(cx, x)?;
            weighted.of_linear(cx, &head, x.clone(), y)?;
            Ok([head.forward(cx, x)?])
        }),
        Block::new("others", ["logits", "y"], [], move |cx, [logits, y]| {
            if with_others {
                cx.cross_entropy(logits.clone(), y, None)?;
                let zeros = cx.zeros(logits.dims())?;
                cx.squared_error(logits, zeros)?;
            }
            Ok([])
        }),
    ];
    Ok(Model::new(p, ["x", "y"], blocks)?.micro_batches(0))
}

/// Checks `losses` and the gradient that waits against PyTorch's definitions, written in Candle.
fn check(trainer: Trainer, with_others: bool, losses: &[f64]) -> Result<()> {
    let gradient = trainer.gradient("head.weight")?.unwrap();
    let head = Var::from_tensor(&trainer.tensor("head.weight")?)?;
    let wide = trainer.tensor("wide.weight")?;
    drop(trainer);
    let [x, y] = tensors(0..ROWS)?;
    let y = y.flatten_all()?;
    let logits = x.flatten_to(1)?.matmul(&head.matmul(&wide)?.t()?)?;
    let each = candle_nn::ops::log_softmax(&logits, 1)?.gather(&y.unsqueeze(1)?, 1)?.squeeze(1)?.neg()?;
    let weights =
        (Tensor::new(&WEIGHTS, &Device::Cpu)?.index_select(&y, 0)? * y.ne(3u32)?.to_dtype(DType::F32)?)?;
    let mut loss = ((&each * &weights)?.sum_all()? / weights.sum_all()?)?;
    if with_others {
        loss = ((loss + each.mean_all()?)? + logits.sqr()?.mean_all()?)?;
    }
    let expected = f64::from(loss.to_scalar::<f32>()?);
    assert!(losses.iter().all(|loss| (loss - expected).abs() < 1e-4), "{losses:?} are not {expected}");
    assert!(distance(&gradient, loss.backward()?.get(&head).unwrap())? < 1e-5);
    Ok(())
}

#[test]
fn each_loss_is_a_mean_over_its_own_targets_however_the_batch_is_cut() {
    each_alone(0..2, |is_cut| {
        let batch = Batch::new(tensors(0..ROWS)?);
        let builder = Trainer::builder(model(true)?, batch.clone()).mode(Mode::Checkpoint);
        let mut trainer = builder.budget(if is_cut == 1 { Budget::Minimum } else { Budget::Free }).build()?;
        assert_eq!(trainer.plan().micro_batches() > 1, is_cut == 1);
        let losses = [trainer.evaluate(&batch)?.loss(), trainer.backward(&batch)?.loss()];
        assert_within(trainer.plan().budget());
        check(trainer, true, &losses)
    });
}

#[test]
fn batches_pool_by_their_targets_weights_even_if_one_has_none() {
    alone(|| {
        let builder = Trainer::builder(model(false)?, Batch::new(tensors(0..ROWS)?));
        let mut trainer = builder.mode(Mode::Baseline).accumulate(true).build()?;
        let mut pooled = [Metrics::default(); 2];
        // The second has a weight of less than one in all.
        for rows in [500..ROWS, 0..5, 5..500] {
            let batch = Batch::new(tensors(rows)?);
            pooled[0] += trainer.evaluate(&batch)?;
            pooled[1] += trainer.backward(&batch)?;
        }
        check(trainer, false, &pooled.map(|metrics| metrics.loss()))
    });
}

#[test]
fn spans_of_one_tensor_make_one_mean_for_each_head() {
    alone(|| {
        let mut p = Parameters::new();
        let heads = [Linear::without_bias(&mut p, "a", 8, 4)?, Linear::without_bias(&mut p, "b", 8, 7)?];
        let blocks = [0..1, 1..4, 4..6].map(|span| {
            Block::new(format!("{span:?}"), ["x", "y"], [], move |cx, [x, y]| {
                let x = cx.narrow(x, span.clone())?;
                let y = cx.narrow(y, span.clone())?;
                heads
                    .iter()
                    .try_for_each(|head| head.cross_entropy(cx, x.clone(), y.clone(), Some(0)))
                    .map(|()| [])
            })
        });
        let batch =
            Batch::new([Tensor::zeros((6, 2, 8), DType::F32, &Device::Cpu)?, labels(12)?.reshape((6, 2))?]);
        let builder = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone());
        let loss = builder.mode(Mode::Baseline).build()?.step(&batch)?.loss;
        // Equal logits give the logarithm of the number of classes.
        assert!((loss - 4f64.ln() - 7f64.ln()).abs() < 1e-6, "{loss}");
        Ok(())
    });
}
