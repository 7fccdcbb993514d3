//! Class weights, with the count that gives PyTorch's mean.

use ckpt_train::layers::CrossEntropy;

use super::open::distance;
use super::*;

const ROWS: usize = 1024;
const WEIGHTS: [f32; 4] = [1.0, 4.0, 0.0, 7.0];

#[test]
fn a_count_of_the_targets_weights_gives_the_weighted_mean_however_the_batch_is_cut() {
    alone(|| {
        let x = values(&[ROWS, 8])?;
        // Sorted, so that no piece has the whole batch's share of each class.
        let targets: Vec<u32> = (0..ROWS).map(|row| (4 * row * row / (ROWS * ROWS)) as u32).collect();
        let batch = |rows: std::ops::Range<usize>| {
            let y = &targets[rows.clone()];
            let count: f32 = y.iter().map(|&class| WEIGHTS[class as usize]).sum();
            let tensors = [x.narrow(0, rows.start, rows.len())?, Tensor::new(y, &Device::Cpu)?];
            Result::<_>::Ok(Batch::new(tensors).with_count(count as usize))
        };
        let mut p = Parameters::new();
        let wide = Linear::new(&mut p, "wide", 8, 1024)?;
        let head = Linear::without_bias(&mut p, "head", 1024, 4)?;
        let weighted = CrossEntropy::new().class_weights(&WEIGHTS);
        let block = Block::new("all", ["x", "y"], [], move |cx, [x, y]| {
            let x = wide.forward(cx, x)?;
            weighted.of_linear(cx, &head, x, y).map(|()| [])
        });
        let model = Model::new(p, ["x", "y"], [block])?.micro_batches(0);
        let builder = Trainer::builder(model, batch(0..ROWS)?).accumulate(true);
        let mut trainer = builder.mode(Mode::Checkpoint).budget(Budget::Minimum).build()?;
        assert!(trainer.plan().micro_batches() > 1);
        let mut metrics = trainer.backward(&batch(0..100)?)?;
        metrics += trainer.backward(&batch(100..ROWS)?)?;
        let gradient = trainer.gradient("head.weight")?.unwrap();
        let head = candle_core::Var::from_tensor(&trainer.tensor("head.weight")?)?;
        let wide = candle_nn::Linear::new(trainer.tensor("wide.weight")?, Some(trainer.tensor("wide.bias")?));
        drop(trainer);

        // PyTorch's definition, with weights of another scale.
        let y = Tensor::new(&targets[..], &Device::Cpu)?;
        let weights = (Tensor::new(&WEIGHTS, &Device::Cpu)? * 0.25)?.index_select(&y, 0)?;
        let logits = x.apply(&wide)?.matmul(&head.t()?)?;
        let losses =
            candle_nn::ops::log_softmax(&logits, 1)?.gather(&y.unsqueeze(1)?, 1)?.squeeze(1)?.neg()?;
        let mean = ((losses * &weights)?.sum_all()? / weights.sum_all()?)?;
        assert!((metrics.loss() - f64::from(mean.to_scalar::<f32>()?)).abs() < 1e-4);
        assert!(distance(&gradient, mean.backward()?.get(&head).unwrap())? < 1e-4);
        Ok(())
    });
}
