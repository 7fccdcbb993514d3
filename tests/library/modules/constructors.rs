//! What a module's constructor may hold, and where its `VarBuilder` leads.

use candle_nn::{Module, VarBuilder, VarMap};

use super::*;

fn model<M: Module + 'static>(
    build: impl Fn(VarBuilder) -> candle_core::Result<M> + 'static,
) -> Result<Model> {
    let mut p = Parameters::new();
    let blocks = [Foreign::new(&mut p, "body", build)?.block(["x"], ["x"]), classifier(&mut p, "head", 8)?];
    Model::new(p, ["x", "y"], blocks)
}

fn batch() -> Result<Batch> {
    Ok(Batch::new([values(&[8, 8])?, labels(8)?]))
}

/// With no audit, which these checks are no part of.
fn built(model: Result<Model>) -> Result<Trainer> {
    Trainer::builder(model?, batch()?).audit(false).build()
}

#[test]
fn a_constructor_that_draws_is_refused_but_a_forward_that_draws_and_a_tensor_drawn_once_are_not() {
    alone(|| {
        let draw = || Tensor::randn(0f32, 1.0, (8, 8), &Device::Cpu);
        let each_build = model(move |_| {
            let projection = draw()?;
            Ok(move |x: &Tensor| x.matmul(&projection))
        });
        let message = built(each_build).unwrap_err().to_string();
        assert!(message.contains("the constructor of `body` makes another module each time"), "{message}");

        built(model(move |_| Ok(move |x: &Tensor| x.matmul(&draw()?))))?;
        let projection = nn::Linear::new(draw()?, None);
        let mut fixed = built(model(move |_| Ok(projection.clone())))?;
        assert_eq!(fixed.evaluate(&batch()?)?, fixed.evaluate(&batch()?)?);
        Ok(())
    });
}

#[test]
fn a_variable_from_elsewhere_is_refused_in_training_alone() {
    alone(|| {
        let outside =
            nn::linear_no_bias(8, 8, VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu))?;
        let expected = values(&[8, 8])?.apply(&outside)?;
        let captured = model(move |_| Ok(outside.clone()))?;
        let beside_its_own = model(|vb| {
            let gain = candle_core::Var::ones(8, vb.dtype(), vb.device())?;
            let layer = nn::linear(8, 8, vb)?;
            Ok(move |x: &Tensor| x.apply(&layer)?.broadcast_mul(&gain))
        });
        for (model, shape) in [(Ok(captured.clone()), "[8, 8]"), (beside_its_own, "[8]")] {
            let message = built(model).unwrap_err().to_string();
            assert!(message.contains(&format!("`body` uses a variable of shape {shape}")), "{message}");
        }

        let head = VarMap::new();
        nn::linear(8, 4, VarBuilder::from_varmap(&head, DType::F32, &Device::Cpu).pp("head"))?;
        let predictor =
            Predictor::builder(captured.with_outputs(["x"])?, batch()?).variables(&head).build()?;
        assert_eq!(super::open::distance(&predictor.predict(&batch()?)?[0], &expected)?, 0.0);
        Ok(())
    });
}

#[test]
fn the_root_of_a_var_builder_is_the_models() {
    alone(|| {
        let mut p = Parameters::new();
        let first = Foreign::new(&mut p, "encoder.first", |vb| {
            assert_eq!(vb.prefix(), "encoder.first");
            nn::linear_no_bias(8, 8, vb)
        })?;
        let second = Foreign::new(&mut p, "second", |vb| {
            assert!(!vb.contains_tensor("encoder.first.weight"));
            nn::linear_no_bias(8, 8, vb.root().pp("encoder").pp("first"))
        })?;
        let model = Model::new(p, ["x"], [first.block(["x"], ["x"]), loss(second)])?;
        let x = values(&[8, 8])?;
        let batch = Batch::new([x.clone()]);
        let mut trainer = Trainer::builder(model, batch.clone()).mode(Mode::Baseline).build()?;
        assert!(matches!(&trainer.parameters()[..], [only] if only.name == "encoder.first.weight"));

        trainer.backward(&batch)?;
        let weight = candle_core::Var::from_tensor(&trainer.tensor("encoder.first.weight")?)?;
        let twice = (x.matmul(&weight.t()?)?.matmul(&weight.t()?)?.sum_all()? / 8.0)?.backward()?;
        let gradient = trainer.gradient("encoder.first.weight")?.unwrap();
        assert!(super::open::distance(&gradient, twice.get(&weight).unwrap())? < 1e-5);
        Ok(())
    });
}
