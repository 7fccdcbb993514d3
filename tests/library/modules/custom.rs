//! A user's own operation: its gradients, its memory, and its mistakes.

use candle_nn::{Init, VarBuilder};
use ckpt_train::layers::custom::{Backward, Forward, Operation};

use super::*;

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    Doubles,
    Forgets,
    Misnames,
    Misshapes,
    SavesParameter,
}

/// `tanh(x) * gain`, and `x * x` as a second output. It keeps its input alone.
#[derive(Clone)]
struct Gate {
    gain: Tensor,
    mistake: Mistake,
}

impl Gate {
    fn new(width: usize, mistake: Mistake, vb: &VarBuilder) -> candle_core::Result<Self> {
        Ok(Self { gain: vb.get_with_hints(width, "gain", Init::Uniform { lo: 0.5, up: 1.5 })?, mistake })
    }

    fn outputs(&self, x: &Tensor) -> candle_core::Result<Vec<Tensor>> {
        Ok(vec![x.tanh()?.broadcast_mul(&self.gain)?, x.sqr()?])
    }
}

impl Operation for Gate {
    fn forward(&self, pass: &mut Forward, inputs: &[Tensor]) -> candle_core::Result<Vec<Tensor>> {
        pass.save(&inputs[0]);
        if self.mistake == Mistake::SavesParameter {
            pass.save(&self.gain);
        }
        self.outputs(&inputs[0])
    }

    fn backward(&self, pass: &mut Backward, saved: &[Tensor], dy: &[Tensor]) -> candle_core::Result<()> {
        let x = &saved[0];
        pass.input(0, || (1.0 - x.tanh()?.sqr()?)?.broadcast_mul(&self.gain)? * &dy[0])?;
        pass.input(0, || (x * &dy[1])? * if self.mistake == Mistake::Doubles { 4.0 } else { 2.0 })?;
        let terms = || x.tanh()? * &dy[0];
        match self.mistake {
            Mistake::Forgets => Ok(()),
            Mistake::Misnames => pass.parameter("weight", terms),
            Mistake::Misshapes => pass.parameter("gain", terms),
            _ => pass.parameter("gain", || terms()?.sum(0)),
        }
    }
}

/// A linear layer and `depth` gates, of which only the first uses its second output. With no `mistake` at
/// all, Candle's autograd differentiates the gates.
fn gates(rows: usize, depth: usize, mistake: Option<Mistake>) -> Result<TrainerBuilder> {
    let mut p = Parameters::new();
    let first = Linear::new(&mut p, "first", 8, 128)?;
    let mut blocks = vec![Block::new("first", ["x"], ["x"], move |cx, [x]| Ok([first.forward(cx, x)?]))];
    for index in 0..depth {
        let name = format!("gate{index}");
        let gate = match mistake {
            Some(mistake) => Foreign::operation(&mut p, &name, move |vb| Gate::new(128, mistake, &vb))?,
            None => Foreign::function(&mut p, &name, |vb| {
                Gate::new(128, Mistake::None, &vb).map(|gate| move |x: &[Tensor], _| gate.outputs(&x[0]))
            })?,
        };
        blocks.push(Block::new(name, ["x"], ["x"], move |cx, [x]| {
            let [y, squares] = <[Value; 2]>::try_from(gate.call(cx, vec![x])?).unwrap();
            // An operation that works in place, on what the gate has not saved.
            let y = cx.tanh(y)?;
            Ok([if index == 0 { cx.add(y, squares)? } else { y }])
        }));
    }
    blocks.push(classifier(&mut p, "head", 128)?);
    Ok(Trainer::builder(Model::new(p, ["x", "y"], blocks)?.micro_batches(0), batch(rows)?))
}

fn batch(rows: usize) -> Result<Batch> {
    Ok(Batch::new([values(&[rows, 8])?, labels(rows)?]))
}

#[test]
fn an_operation_trains_as_candles_autograd_of_its_forward_does() {
    alone(|| {
        let trained = |builder: TrainerBuilder| {
            let mut trainer =
                builder.optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(1.0)).build()?;
            trainer.step(&batch(40)?)?;
            trainer.step(&batch(7)?)?;
            let names = ["first.weight", "gate0.gain", "gate1.gain", "gate2.gain"];
            let all = names.map(|name| trainer.tensor(name).unwrap().flatten_all().unwrap());
            Ok::<_, Error>(Tensor::cat(&all, 0)?)
        };
        for (mode, frozen) in
            [(Mode::Baseline, "head"), (Mode::Checkpoint, "gate1"), (Mode::Baseline, "first")]
        {
            let [own, stock] = [Some(Mistake::None), None]
                .map(|kind| trained(gates(40, 3, kind)?.mode(mode).freeze(frozen)));
            let distance = (own? - stock?)?.abs()?.max_all()?.to_scalar::<f32>()?;
            assert!(distance < 1e-5, "{mode}: off by {distance}");
        }
        Ok(())
    });
}

#[test]
fn an_operation_keeps_only_what_it_saves_and_holds_its_budget() {
    each_alone(0..2, |case| {
        let builder = |kind| Ok::<_, Error>(gates(4096, 6, kind)?.mode(Mode::Baseline));
        let own = builder(Some(Mistake::None))?.plan()?.predicted_peak();
        // Candle's graph also has each gate's tanh and both its outputs, of 2 MiB each.
        assert!(own + Bytes::mib(30) < builder(None)?.plan()?.predicted_peak());

        let mode = [Mode::Baseline, Mode::Auto][case as usize];
        let mut trainer = builder(Some(Mistake::None))?.mode(mode).budget(Budget::Minimum).build()?;
        assert!(!trainer.step(&batch(4096)?)?.skipped);
        assert_eq!(trainer.plan().micro_batches() > 1, mode == Mode::Auto);
        assert_within(trainer.plan().budget());
        Ok(())
    });
}

#[test]
fn a_mistake_in_an_operation_is_named_before_training() {
    alone(|| {
        let cases = [
            (Mistake::Doubles, "the gradient of input 0 of `gate0` is wrong"),
            (Mistake::Forgets, "Its backward must call parameter(\"gain\", ..)"),
            (Mistake::Misnames, "it has no parameter `weight`; it asked for [\"gain\"]"),
            (Mistake::Misshapes, "`gain` has shape [128], but its gradient has [8, 128]"),
            (Mistake::SavesParameter, "saves its parameter `gain`"),
        ];
        for (mistake, expected) in cases {
            let message = gates(8, 1, Some(mistake))?.build().unwrap_err().to_string();
            assert!(message.contains(expected) && !message.contains("twin"), "{message}");
        }
        Ok(())
    });
}
