//! Structs of stock layers, in a `Chain`.

use candle_core::Module;
use candle_nn::{VarBuilder, VarMap};

use super::open::distance;
use super::*;

struct Gated {
    gate: candle_nn::Linear,
}

impl Gated {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self { gate: candle_nn::linear(8, 8, vb.pp("gate"))? })
    }

    /// It would show if its tensors changed places, or its flag were lost.
    fn forward(&self, x: &Tensor, shift: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        (x.apply(&self.gate)?.tanh()? * if train { 2.0 } else { 1.0 })? - shift
    }
}

fn head(vb: VarBuilder) -> candle_core::Result<candle_nn::Linear> {
    candle_nn::linear(8, 4, vb)
}

#[test]
fn a_chain_of_structs_computes_what_candle_does() {
    alone(|| {
        let x = values(&[6, 8])?;
        let shift = x.sqr()?;
        let mut chain = Chain::new(["x", "shift", "y"]);
        chain.add("first", Gated::new, Gated::forward, ["x", "shift"], "x")?;
        chain.add("second", Gated::new, |part: &Gated, x: &Tensor| part.forward(x, x, false), ["x"], "x")?;
        chain.add("head", head, candle_nn::Linear::forward, ["x"], "logits")?;
        let batch = Batch::new([x.clone(), shift.clone(), labels(6)?]);
        let builder = Trainer::builder(chain.cross_entropy("logits", "y")?, batch.clone());
        let mut trainer = builder.mode(Mode::Checkpoint).build()?;

        let variables = VarMap::new();
        trainer.copy_to(&variables)?;
        let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
        let first = Gated::new(vb.pp("first"))?;
        let loss = |train: bool| {
            let x = first.forward(&x, &shift, train)?;
            let x = Gated::new(vb.pp("second"))?.forward(&x, &x, false)?;
            Result::<_>::Ok(candle_nn::loss::cross_entropy(&x.apply(&head(vb.pp("head"))?)?, &labels(6)?)?)
        };
        for (train, found) in [(false, trainer.evaluate(&batch)?), (true, trainer.backward(&batch)?)] {
            assert!((found.loss() - f64::from(loss(train)?.to_scalar::<f32>()?)).abs() < 1e-5);
        }
        let gradient = trainer.gradient("first.gate.weight")?.unwrap();
        assert!(distance(&gradient, loss(true)?.backward()?.get(first.gate.weight()).unwrap())? < 1e-5);
        Ok(())
    });
}

#[test]
fn a_chain_takes_lean_blocks_and_names_a_value_that_nothing_writes() -> Result<()> {
    let ending_in = |written: &str| {
        let mut chain = Chain::new(["features", "y"]);
        chain.add("body", head, candle_nn::Linear::forward, ["features"], written)?;
        let last = classifier(chain.parameters(), "last", 4)?;
        chain.push(last);
        chain.build()
    };
    let names: Vec<String> = ending_in("x")?.parameters().iter().map(|one| one.name.clone()).collect();
    assert_eq!(names, ["body.weight", "body.bias", "last.weight", "last.bias"]);
    assert!(ending_in("hidden").unwrap_err().to_string().contains("`last` reads `x`"));
    Ok(())
}
