//! A U-Net of lean layers with a squared error, under a budget. It learns to take the noise out of ripples.
//!
//! `cargo run --release --example unet -- 96MiB`

use candle_core::{Device, Tensor};
use ckpt_train::layers::{Conv2d, GroupNorm};
use ckpt_train::{
    Allocator, Batch, Block, Budget, Context, Model, Optimizer, OptimizerKind, Parameters, Result, Trainer,
    Value,
};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator::new();

const ROWS: usize = 16;
const SIDE: usize = 64;
/// At full, half and quarter size.
const CHANNELS: [usize; 3] = [16, 32, 64];
const NOISE: f64 = 0.5;

/// Twice a convolution, a group norm and a SiLU.
#[derive(Clone, Copy)]
struct Stage([(Conv2d, GroupNorm); 2]);

impl Stage {
    fn new(parameters: &mut Parameters, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        let mut unit = |index, inputs| -> Result<_> {
            let conv = Conv2d::with_bias(parameters, &format!("{name}.conv{index}"), inputs, outputs, 3)?;
            Ok((conv, GroupNorm::new(parameters, &format!("{name}.norm{index}"), 4, outputs, 1e-5)?))
        };
        Ok(Self([unit(1, inputs)?, unit(2, outputs)?]))
    }

    fn forward(&self, cx: &mut Context, mut x: Value) -> Result<Value> {
        for (conv, norm) in self.0 {
            x = conv.forward(cx, x)?;
            x = norm.forward(cx, x)?;
            x = cx.silu(x)?;
        }
        Ok(x)
    }
}

/// Each level's output has a name of its own, by which the way back up reads it again.
fn model() -> Result<Model> {
    let mut parameters = Parameters::new();
    let first = Stage::new(&mut parameters, "down.0", 1, CHANNELS[0])?;
    let mut blocks =
        vec![Block::new("down.0", ["noisy"], ["level 0"], move |cx, [x]| Ok([first.forward(cx, x)?]))];
    for level in 1..CHANNELS.len() {
        let name = format!("down.{level}");
        let stage = Stage::new(&mut parameters, &name, CHANNELS[level - 1], CHANNELS[level])?;
        let [above, own] = [level - 1, level].map(|level| format!("level {level}"));
        blocks.push(Block::new(name, [&*above], [&*own], move |cx, [x]| {
            let x = cx.max_pool(x, 2, 2, 0)?;
            Ok([stage.forward(cx, x)?])
        }));
    }
    for level in (0..CHANNELS.len() - 1).rev() {
        let name = format!("up.{level}");
        let stage =
            Stage::new(&mut parameters, &name, CHANNELS[level + 1] + CHANNELS[level], CHANNELS[level])?;
        let [below, own] = [level + 1, level].map(|level| format!("level {level}"));
        blocks.push(Block::new(name, [&*below, &*own], [&*own], move |cx, [x, skip]| {
            let x = cx.upsample_bilinear(x, 2)?;
            let x = cx.concat_last(vec![x, skip])?;
            Ok([stage.forward(cx, x)?])
        }));
    }
    let head = Conv2d::with_bias(&mut parameters, "head", CHANNELS[0], 1, 1)?;
    blocks.push(Block::new("loss", ["level 0", "clean"], [], move |cx, [x, clean]| {
        let denoised = head.forward(cx, x)?;
        cx.squared_error(denoised, clean).map(|()| [])
    }));
    Ok(Model::new(parameters, ["noisy", "clean"], blocks)?.micro_batches(0))
}

fn batch(step: usize) -> Result<Batch> {
    let pixels = (step * ROWS..(step + 1) * ROWS).flat_map(|image| {
        let (down, across) = (image as f32).sin_cos();
        (0..SIDE * SIDE).map(move |i| (0.3 * (down * (i / SIDE) as f32 + across * (i % SIDE) as f32)).sin())
    });
    let clean = Tensor::from_iter(pixels, &Device::Cpu)?.reshape((ROWS, SIDE, SIDE, 1))?;
    let noisy = (clean.randn_like(0.0, NOISE)? + &clean)?;
    // The loss is a mean over the pixels.
    Ok(Batch::new([noisy, clean]).with_count(ROWS * SIDE * SIDE))
}

fn main() -> Result<()> {
    let budget: Budget = std::env::args().nth(1).unwrap_or_else(|| "96MiB".into()).parse()?;
    let optimizer = Optimizer::new(OptimizerKind::AdamW).learning_rate(0.003);
    let mut trainer = Trainer::builder(model()?, batch(0)?).budget(budget).optimizer(optimizer).build()?;
    for block in trainer.plan().blocks() {
        println!("{:8} {:?}, {} forward passes", block.name(), block.dtype(), block.forward_passes());
    }
    println!("{} micro-batches", trainer.plan().micro_batches());
    for step in 1..=40 {
        let loss = trainer.step(&batch(step)?)?.loss;
        if step % 10 == 0 {
            println!("step {step}: squared error {loss:.4}");
        }
    }
    let error = trainer.evaluate(&batch(0)?)?.loss();
    println!("squared error {error:.4}, from the noise's {}", NOISE * NOISE);
    println!("peak {} of {}", trainer.peak(), trainer.plan().budget());
    Ok(())
}
