//! An operation of your own between lean layers: the Snake activation, with a trained frequency for each unit.
//! The network learns a wave.
//!
//! `cargo run --profile bench --example operation -- 64MiB`

use candle_core::{Device, Tensor};
use candle_nn::{Init, VarBuilder};
use ckpt_train::layers::custom::{Backward, Forward, Operation};
use ckpt_train::layers::{Foreign, Linear};
use ckpt_train::{
    Allocator, Batch, Block, Budget, Model, Optimizer, OptimizerKind, Parameters, Result, Trainer,
};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator::new();

const ROWS: usize = 4096;
const WIDTH: usize = 64;

/// `x + sin²(a x) / a`. Candle's autograd would keep every step of that; this keeps only `x`.
struct Snake {
    frequency: Tensor,
}

impl Snake {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self { frequency: vb.get_with_hints(WIDTH, "frequency", Init::Const(2.0))? })
    }
}

impl Operation for Snake {
    fn forward(&self, pass: &mut Forward, inputs: &[Tensor]) -> candle_core::Result<Vec<Tensor>> {
        let x = &inputs[0];
        pass.save(x);
        let wave = x.broadcast_mul(&self.frequency)?.sin()?.sqr()?;
        Ok(vec![(x + wave.broadcast_div(&self.frequency)?)?])
    }

    fn backward(&self, pass: &mut Backward, saved: &[Tensor], dy: &[Tensor]) -> candle_core::Result<()> {
        let phase = saved[0].broadcast_mul(&self.frequency)?;
        let slope = (&phase * 2.0)?.sin()?;
        pass.input(0, || (&slope + 1.0)? * &dy[0])?;
        pass.parameter("frequency", || {
            let terms = ((&phase * &slope)? - phase.sin()?.sqr()?)?;
            (terms * &dy[0])?.sum(0)? / self.frequency.sqr()?
        })
    }
}

/// A loss can be an operation too: `(y - target)²`, which keeps only the difference.
struct SquaredError;

impl Operation for SquaredError {
    fn forward(&self, pass: &mut Forward, inputs: &[Tensor]) -> candle_core::Result<Vec<Tensor>> {
        let difference = (&inputs[0] - &inputs[1])?;
        pass.save(&difference);
        Ok(vec![difference.sqr()?])
    }

    fn backward(&self, pass: &mut Backward, saved: &[Tensor], dy: &[Tensor]) -> candle_core::Result<()> {
        pass.input(0, || (&saved[0] * &dy[0])? * 2.0)?;
        pass.input(1, || (&saved[0] * &dy[0])? * -2.0)
    }
}

fn model() -> Result<Model> {
    let mut parameters = Parameters::new();
    let mut blocks = Vec::new();
    for index in 0..4 {
        let name = format!("layers.{index}");
        let inputs = if index == 0 { 1 } else { WIDTH };
        let linear = Linear::new(&mut parameters, &format!("{name}.linear"), inputs, WIDTH)?;
        let snake = Foreign::operation(&mut parameters, &format!("{name}.snake"), Snake::new)?;
        blocks.push(Block::new(name, ["x"], ["x"], move |cx, [x]| {
            let x = linear.forward(cx, x)?;
            Ok([snake.forward(cx, x)?])
        }));
    }
    let head = Linear::new(&mut parameters, "head", WIDTH, 1)?;
    blocks.push(Block::new("head", ["x"], ["y"], move |cx, [x]| Ok([head.forward(cx, x)?])));
    let error = Foreign::operation(&mut parameters, "error", |_| Ok(SquaredError))?;
    blocks.push(error.block(["y", "target"], ["errors"]));
    blocks.push(Block::new("loss", ["errors"], [], |cx, [errors]| cx.add_loss(errors).map(|()| [])));
    Model::new(parameters, ["x", "target"], blocks)
}

fn main() -> Result<()> {
    let x = Tensor::arange(0.0, ROWS as f32, &Device::Cpu)?.affine(6.0 / ROWS as f64, -3.0)?.unsqueeze(1)?;
    let batch = Batch::new([x.clone(), (x * 4.0)?.sin()?]);

    let budget: Budget = std::env::args().nth(1).unwrap_or_else(|| "min".into()).parse()?;
    let optimizer = Optimizer::new(OptimizerKind::Adam).learning_rate(0.003);
    // Building measures both operations, and checks their backwards against finite differences.
    let mut trainer =
        Trainer::builder(model()?, batch.clone()).budget(budget).optimizer(optimizer).build()?;
    for step in 1..=100 {
        let loss = trainer.step(&batch)?.loss;
        if step % 20 == 0 {
            println!("step {step}: loss {loss:.4}");
        }
    }
    println!("peak {} of {}", trainer.peak(), trainer.plan().budget());
    Ok(())
}
