//! A deep network of unmodified candle-nn layers: under Candle's own `backward()` and AdamW, and then
//! under a quarter of that run's peak memory. Each runs in its own process, from the same weights.
//!
//! `cargo bench --bench wrapped`. Fails if the peak, the time or the losses miss their targets.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Instant;

use candle_core::{DType, Device, Tensor};
use candle_nn::{Linear, Module, VarBuilder, VarMap};
use ckpt_train::layers::Foreign;
use ckpt_train::{
    Allocator, Batch, Block, Bytes, Mode, Model, Optimizer, OptimizerKind, Parameters, Trainer,
};
use serde::{Deserialize, Serialize};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const DEPTH: usize = 24;
const WIDTH: usize = 256;
const ROWS: usize = 2048;
const STEPS: usize = 4;
const MOST_TIME: f64 = 1.4;

/// Set, to a number of bytes, in the process that trains under a budget.
const BUDGET: &CStr = c"STOCK_BENCH_BUDGET";

/// Stock Candle gets the system's allocator, as its users have.
struct Either;

fn allocator() -> &'static dyn GlobalAlloc {
    static BUDGETED: OnceLock<bool> = OnceLock::new();
    static OURS: Allocator = Allocator::new();
    // SAFETY: nothing changes this process's environment. Unlike `std::env`, `getenv` does not allocate.
    if *BUDGETED.get_or_init(|| !unsafe { libc::getenv(BUDGET.as_ptr()) }.is_null()) {
        &OURS
    } else {
        &System
    }
}

// SAFETY: every call goes to the same allocator, whose contract is this one.
unsafe impl GlobalAlloc for Either {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { allocator().alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { allocator().alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        unsafe { allocator().dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Either = Either;

struct Residual(Linear, Linear);

impl Residual {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self(
            candle_nn::linear(WIDTH, WIDTH, vb.pp("up"))?,
            candle_nn::linear(WIDTH, WIDTH, vb.pp("down"))?,
        ))
    }
}

impl Module for Residual {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x + (self.1.forward(&self.0.forward(x)?.relu()?)? * 0.1)?
    }
}

#[derive(Serialize, Deserialize)]
struct Figures {
    /// Each depends on all the gradients before it.
    losses: Vec<f64>,
    seconds: f64,
    peak: u64,
}

fn measure(mut step: impl FnMut(&Tensor, &Tensor) -> Result<f64>) -> Result<Figures> {
    let (x, labels) = data()?;
    let mut losses = Vec::new();
    let mut seconds = Vec::new();
    for _ in 0..STEPS {
        let started = Instant::now();
        losses.push(step(&x, &labels)?);
        seconds.push(started.elapsed().as_secs_f64());
    }
    seconds[1..].sort_by(f64::total_cmp);
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak =
        status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()).ok_or("no VmHWM")?;
    Ok(Figures { losses, seconds: seconds[STEPS / 2], peak: peak.parse::<u64>()? << 10 })
}

fn data() -> Result<(Tensor, Tensor)> {
    let x =
        Tensor::arange(0f32, (ROWS * WIDTH) as f32, &Device::Cpu)?.sqr()?.sin()?.reshape((ROWS, WIDTH))?;
    Ok((x, Tensor::from_iter((0..ROWS).map(|row| (row % WIDTH) as u32), &Device::Cpu)?))
}

fn stock(weights: &str) -> Result<Figures> {
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let layers =
        (0..DEPTH).map(|index| Residual::new(vb.pp(index))).collect::<candle_core::Result<Vec<_>>>()?;
    variables.save(weights)?;
    let mut adamw = candle_nn::AdamW::new_lr(variables.all_vars(), 1e-3)?;
    measure(|x, labels| {
        let logits = layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))?;
        let loss = candle_nn::loss::cross_entropy(&logits, labels)?;
        candle_nn::Optimizer::backward_step(&mut adamw, &loss)?;
        Ok(loss.to_scalar::<f32>()?.into())
    })
}

fn budgeted(weights: &str, budget: Bytes) -> Result<Figures> {
    let mut parameters = Parameters::new();
    let mut blocks = Vec::new();
    for index in 0..DEPTH {
        blocks.push(Foreign::new(&mut parameters, &index.to_string(), Residual::new)?.block(["x"], ["x"]));
    }
    blocks.push(Block::new("loss", ["x", "y"], [], |cx, [x, y]| cx.cross_entropy(x, y, None).map(|()| [])));
    let builder =
        Trainer::builder(Model::new(parameters, ["x", "y"], blocks)?, Batch::new(<[_; 2]>::from(data()?)));
    let builder = builder.optimizer(Optimizer::new(OptimizerKind::AdamW)).weights(weights);
    let mut trainer = builder.mode(Mode::Checkpoint).budget(budget).build()?;
    measure(|x, labels| Ok(trainer.step(&Batch::new([x.clone(), labels.clone()]))?.loss))
}

fn main() -> Result<()> {
    let (arguments, variable): (Vec<String>, _) = (std::env::args().collect(), BUDGET.to_str()?);
    if let [_, flag, weights] = &arguments[..]
        && flag == "--child"
    {
        let figures = std::env::var(variable)
            .map_or_else(|_| stock(weights), |size| budgeted(weights, size.parse()?))?;
        println!("{}", serde_json::to_string(&figures)?);
        return Ok(());
    }
    let weights = tempfile::NamedTempFile::new()?;
    let run = |name: &str, budget: Option<u64>| -> Result<Figures> {
        let mut child = Command::new(std::env::current_exe()?);
        child.arg("--child").arg(weights.path()).envs(budget.map(|bytes| (variable, bytes.to_string())));
        let figures: Figures =
            serde_json::from_slice(&child.stderr(std::process::Stdio::inherit()).output()?.stdout)?;
        println!(
            "{name}: peak {}, {:.2} s/step, losses {:.5?}",
            Bytes::new(figures.peak),
            figures.seconds,
            figures.losses
        );
        Ok(figures)
    };
    let stock = run("stock Candle", None)?;
    let ours = run("ckpt-train", Some(stock.peak / 4))?;
    let same = stock.losses.iter().zip(&ours.losses).all(|(a, b)| (a - b).abs() < 1e-3);
    if same && ours.peak <= stock.peak / 4 && ours.seconds <= MOST_TIME * stock.seconds {
        Ok(())
    } else {
        Err("a target was missed".into())
    }
}
