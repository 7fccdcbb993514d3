//! Losses and accuracies mean what they say.

use super::*;

/// Eight rows, each of its own class among four, twice over.
fn separable() -> Result<[Tensor; 2]> {
    Ok([Tensor::eye(8, DType::F32, &Device::Cpu)?, labels(8)?])
}

/// After it has learnt `batch`, with this many heads.
fn trained(heads: usize, batch: &Batch) -> Result<Trainer> {
    let mut p = Parameters::new();
    let blocks =
        (0..heads).map(|head| classifier(&mut p, &format!("head{head}"), 8)).collect::<Result<Vec<_>>>()?;
    let adam = Optimizer::new(OptimizerKind::Adam).learning_rate(0.2);
    let mut trainer =
        Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone()).optimizer(adam).build()?;
    (0..30).try_for_each(|_| trainer.step(batch).map(drop))?;
    Ok(trainer)
}

#[test]
fn accuracy_is_a_share_of_the_targets_that_were_scored() {
    alone(|| {
        let batch = Batch::new(separable()?);
        assert_eq!(trained(3, &batch)?.evaluate(&batch)?.accuracy(), 1.0);
        let by_the_pair = batch.with_count(4);
        assert_eq!(trained(1, &by_the_pair)?.evaluate(&by_the_pair)?.accuracy(), 1.0);
        Ok(())
    });
}

#[test]
fn an_evaluation_that_is_not_a_number_is_said() {
    let said = alone(|| {
        let [x, y] = separable()?;
        let mut trainer = trained(1, &Batch::new([x.clone(), y.clone()]))?;
        assert!(trainer.evaluate(&Batch::new([(x * f64::NAN)?, y]))?.loss().is_nan());
        Ok(())
    });
    assert!(said.contains("NaN"), "{said}");
}

#[test]
fn a_scalar_loss_keeps_its_width_on_the_way_to_a_16_bit_block() {
    alone(|| {
        let mut p = Parameters::new();
        let squares = Foreign::new(&mut p, "squares", |vb| {
            let layer = candle_nn::linear(8, 8, vb)?;
            Ok(move |x: &Tensor| x.apply(&layer)?.sqr()?.sum_all()? + 1e6)
        })?;
        let blocks = [
            squares.block(["x"], ["x"]),
            Block::new("loss", ["x"], [], |cx, [x]| cx.add_loss(x).map(|()| [])),
        ];
        let batch = Batch::new([values(&[8, 8])?]);
        let builder = Trainer::builder(Model::new(p, ["x"], blocks)?, batch.clone());
        let wide = builder.clone().mode(Mode::Baseline).build()?.evaluate(&batch)?.loss();
        assert_eq!(builder.mode(Mode::Amp).half(Half::F16).build()?.evaluate(&batch)?.loss(), wide);
        Ok(())
    });
}

#[test]
fn modules_hand_each_other_f32_in_16_bit_blocks() {
    alone(|| {
        let mut p = Parameters::new();
        let shift = Foreign::new(&mut p, "shift", |_| Ok(|x: &Tensor| x + 1000.0))?;
        let sine = Foreign::new(&mut p, "sine", |_| Ok(Tensor::sin))?;
        let [first, second] = [shift.clone(), sine.clone()];
        let blocks = [
            shift.block(["x"], ["late"]),
            sine.block(["late"], ["across"]),
            Block::new("both", ["x"], ["within"], move |cx, [x]| {
                let late = first.forward(cx, x)?;
                Ok([second.forward(cx, late)?])
            }),
            Block::new("mix", ["across", "within"], ["x"], |cx, [a, b]| Ok([cx.add(a, b)?])),
            classifier(&mut p, "head", 8)?,
        ];
        let x = values(&[8, 8])?;
        let batch = Batch::new([x.clone(), labels(8)?]);
        let builder = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone());
        let mut trainer = builder.mode(Mode::Amp).build()?;
        for sines in trainer.predict(&batch, ["across", "within"])? {
            assert_eq!(super::open::distance(&sines, &(&x + 1000.0)?.sin()?)?, 0.0);
        }
        Ok(())
    });
}
