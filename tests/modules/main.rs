//! Users' own modules, values and trainers, at the edges of the library.
//!
//! Memory is the operating system's count, so each test runs in a process of its own.
#![cfg(target_os = "linux")]

mod chains;
mod constructors;
mod custom;
mod figures;
mod lean;
mod means;
mod memory;
mod open;
mod results;
mod structs;
mod trainers;
mod twins;
mod weighted;
mod weights;

use std::process::Command;

use candle_core::{DType, Device, Tensor};
use ckpt_train::layers::{Foreign, Linear};
use ckpt_train::*;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator::new();

const CASE: &str = "CKPT_TRAIN_TEST_CASE";

/// Runs `test` on each of `cases` in a new process, and gives what they all wrote on standard error.
fn each_alone(cases: std::ops::Range<u64>, test: impl FnOnce(u64) -> Result<()>) -> String {
    if let Ok(case) = std::env::var(CASE) {
        test(case.parse().unwrap()).unwrap();
        std::process::exit(0);
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut said = String::new();
    for case in cases {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &name, "--nocapture"]).env(CASE, case.to_string());
        let output = command.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "case {case}: {}\n{stderr}", output.status);
        said += &stderr;
    }
    said
}

fn alone(test: impl FnOnce() -> Result<()>) -> String {
    each_alone(0..1, |_| test())
}

/// Fails if this process has ever been larger than `budget`.
#[track_caller]
fn assert_within(budget: Bytes) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = Bytes::new(kib.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10);
    assert!(peak <= budget, "{peak} is over {budget}");
}

/// Fixed, uneven values.
fn values(dims: &[usize]) -> Result<Tensor> {
    let count: usize = dims.iter().product();
    let value = |index: usize| ((index * index % 997) as f32).cos();
    Ok(Tensor::from_iter((0..count).map(value), &Device::Cpu)?.reshape(dims)?)
}

fn labels(rows: usize) -> Result<Tensor> {
    Ok(Tensor::from_iter((0..rows as u32).map(|row| row % 4), &Device::Cpu)?)
}

/// The cross-entropy of `x` against `y`, over four classes.
fn classifier(parameters: &mut Parameters, name: &str, width: usize) -> Result<Block> {
    let head = Linear::new(parameters, name, width, 4)?;
    Ok(Block::new(name, ["x", "y"], [], move |cx, [x, y]| head.cross_entropy(cx, x, y, None).map(|()| [])))
}

/// Adds what `module` makes of `x` to the loss.
fn loss(module: Foreign) -> Block {
    Block::new("loss", ["x"], [], move |cx, [x]| {
        let terms = module.forward(cx, x)?;
        cx.add_loss(terms).map(|()| [])
    })
}

/// `[B,T,D]` to the same, with `heads` matrices of `T` by `T` scores for each row.
fn attend(x: &Tensor, heads: usize, mask: Option<&Tensor>) -> candle_core::Result<Tensor> {
    let (rows, steps, width) = x.dims3()?;
    let split = x.reshape((rows, steps, heads, width / heads))?.transpose(1, 2)?.contiguous()?;
    let scores = (split.matmul(&split.t()?.contiguous()?)? * 0.1)?;
    let scores = mask.map_or(Ok(scores.clone()), |mask| scores.broadcast_add(mask))?;
    let mixed = candle_nn::ops::softmax(&scores, 3)?.matmul(&split)?;
    mixed.transpose(1, 2)?.reshape((rows, steps, width))
}

fn causal_mask(steps: usize) -> Result<Tensor> {
    Ok(Tensor::tril2(steps, DType::F32, &Device::Cpu)?.affine(30.0, -30.0)?)
}

/// Starts a thread that keeps taking and freeing 1 MiB.
fn start_loader() {
    std::thread::spawn(|| {
        loop {
            let buffer = std::hint::black_box(vec![1f32; 1 << 18]);
            std::thread::sleep(std::time::Duration::from_micros(300));
            drop(buffer);
            std::thread::sleep(std::time::Duration::from_micros(300));
        }
    });
}
