//! What a user's program can do to the layers and to the memory that it shares with a trainer.

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Tensor};
use ckpt_train::layers::{Conv2d, Linear};
use ckpt_train::*;

/// Gives a tensor another storage.
struct Replace(Vec<f32>);

impl InplaceOp1 for Replace {
    fn name(&self) -> &'static str {
        "replace"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        *storage = CpuStorage::F32(self.0.clone());
        Ok(())
    }
}

/// A model whose loss is the sum of `forward`'s result, on `x`, with plain gradient descent at a rate of 1.
fn summing(
    parameters: Parameters,
    x: Tensor,
    forward: impl Fn(&mut Context, Value) -> Result<Value> + 'static,
) -> Result<(Trainer, Batch)> {
    let block = Block::new("sum", ["x"], [], move |cx, [x]| {
        let terms = forward(cx, x)?;
        cx.add_loss(terms).map(|()| [])
    });
    let batch = Batch::new([x]).with_count(1);
    let builder = Trainer::builder(Model::new(parameters, ["x"], [block])?, batch.clone());
    let sgd = Optimizer::new(OptimizerKind::Sgd).learning_rate(1.0);
    Ok((builder.mode(Mode::Baseline).optimizer(sgd).build()?, batch))
}

#[test]
fn a_shared_weight_may_move_but_not_change_its_size() -> Result<()> {
    let mut parameters = Parameters::new();
    let layer = Linear::without_bias(&mut parameters, "fc", 2, 1)?;
    let x = Tensor::new(&[[1f32, 2.0]], &Device::Cpu)?;
    let (mut trainer, batch) = summing(parameters, x, move |cx, x| layer.forward(cx, x))?;
    let weight = trainer.tensor("fc.weight")?;

    weight.inplace_op1(&Replace(vec![10.0, 20.0]))?;
    assert_eq!(trainer.step(&batch)?.loss, 50.0);
    assert_eq!(weight.to_vec2::<f32>()?, [[9.0, 18.0]]);

    weight.inplace_op1(&Replace(Vec::new()))?;
    let message = trainer.step(&batch).unwrap_err().to_string();
    assert!(message.contains("2 f32 elements") && message.contains("replaced by 0"), "{message}");
    Ok(())
}

#[test]
fn a_loss_of_a_million_terms_adds_up() -> Result<()> {
    let mut parameters = Parameters::new();
    let layer = Linear::without_bias(&mut parameters, "fc", 1, 1)?;
    let count = 1_000_000;
    let terms = Tensor::from_vec(vec![0.1f32; count], count, &Device::Cpu)?;
    let (mut trainer, batch) = summing(parameters, terms, move |cx, terms| {
        cx.add_loss(terms)?;
        let zero = cx.zeros(&[1, 1])?;
        layer.forward(cx, zero)
    })?;
    let exact = count as f64 * f64::from(0.1f32);
    for loss in [trainer.step(&batch)?.loss, trainer.evaluate(&batch)?.loss()] {
        assert!((loss / exact - 1.0).abs() < 1e-9, "{loss}");
    }
    Ok(())
}

#[test]
fn vectors_of_different_lengths_are_concatenated() -> Result<()> {
    let mut parameters = Parameters::new();
    let layer = Linear::without_bias(&mut parameters, "fc", 4, 1)?;
    let x = Tensor::new(&[1f32, 2.0, 3.0], &Device::Cpu)?;
    let (mut trainer, batch) = summing(parameters, x, move |cx, x| {
        let last = cx.narrow(x.clone(), 2..3)?;
        let joined = cx.concat(vec![last, x])?;
        layer.forward(cx, joined)
    })?;
    trainer.tensor("fc.weight")?.zero_set()?;
    trainer.step(&batch)?;
    assert_eq!(trainer.tensor("fc.weight")?.to_vec2::<f32>()?, [[-3.0, -1.0, -2.0, -3.0]]);
    Ok(())
}

#[test]
fn a_layer_whose_namesake_has_another_shape_is_refused() -> Result<()> {
    let stranger = Conv2d::new(&mut Parameters::new(), "conv", 1, 1, 5)?;
    let mut parameters = Parameters::new();
    Conv2d::new(&mut parameters, "conv", 1, 1, 3)?;
    let x = Tensor::ones((1, 8, 8, 1), DType::F32, &Device::Cpu)?;
    let message = summing(parameters, x, move |cx, x| stranger.forward(cx, x)).unwrap_err().to_string();
    assert!(message.contains("Conv cannot take") && message.contains("[1, 1, 3, 3]"), "{message}");
    Ok(())
}

#[test]
fn a_stride_far_beyond_the_image_takes_one_window() -> Result<()> {
    let mut parameters = Parameters::new();
    let first = Conv2d::new(&mut parameters, "first", 1, 1, 1)?;
    let second = Conv2d::new(&mut parameters, "second", 1, 1, 1)?.stride(1 << 40);
    let x = Tensor::arange(1f32, 5.0, &Device::Cpu)?.reshape((1, 2, 2, 1))?;
    let (mut trainer, batch) = summing(parameters, x, move |cx, x| {
        let x = first.forward(cx, x)?;
        second.forward(cx, x)
    })?;
    trainer.tensor("first.weight")?.inplace_op1(&Replace(vec![2.0]))?;
    trainer.tensor("second.weight")?.inplace_op1(&Replace(vec![3.0]))?;
    assert_eq!(trainer.step(&batch)?.loss, 6.0);
    assert_eq!(trainer.tensor("first.weight")?.flatten_all()?.to_vec1::<f32>()?, [-1.0]);
    Ok(())
}
