//! A profile through the library, against books that this test keeps itself.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::{DType, Device, Tensor};
use ckpt_train::layers::{Foreign, Linear};
use ckpt_train::trace::Phase;
use ckpt_train::*;

/// Counts the bytes that are asked of the allocator.
struct Counting(Allocator);

static LIVE: AtomicU64 = AtomicU64::new(0);
static PEAK: AtomicU64 = AtomicU64::new(0);

// SAFETY: each call goes to the allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size() as u64, Relaxed) + layout.size() as u64, Relaxed);
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size() as u64, Relaxed);
        unsafe { self.0.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting(Allocator::new());

const ROWS: usize = 1024;
const WIDTH: usize = 256;

#[test]
fn the_peak_is_the_allocators_with_what_an_operation_frees_before_it_returns() -> Result<()> {
    let mut p = Parameters::new();
    let (first, head) = (Linear::new(&mut p, "first", WIDTH, WIDTH)?, Linear::new(&mut p, "head", WIDTH, 3)?);
    // Its input is 1 MiB, and for a moment it holds 32 times that.
    let wasteful = Foreign::new(&mut p, "wasteful", |_| {
        Ok(candle_nn::func(|x| {
            drop(std::hint::black_box(vec![1f32; 32 * x.elem_count()]));
            x.tanh()
        }))
    })?;
    let blocks = vec![
        Block::new("first", ["x"], ["x"], move |cx, [x]| Ok([first.forward(cx, x)?])),
        wasteful.block(["x"], ["x"]),
        Block::new("head", ["x", "y"], [], move |cx, [x, y]| head.cross_entropy(cx, x, y, None).map(|()| [])),
    ];
    let inputs = Tensor::ones((ROWS, WIDTH), DType::F32, &Device::Cpu)?;
    let batch = Batch::new([inputs, Tensor::zeros(ROWS, DType::U32, &Device::Cpu)?]);
    let mut trainer = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone())
        .optimizer(Optimizer::new(OptimizerKind::Adam))
        .mode(Mode::Baseline)
        .build()?;
    trainer.step(&batch)?;

    PEAK.store(0, Relaxed);
    let (_, trace) = trainer.profile(&batch)?;
    let (counted, peak) = (PEAK.load(Relaxed), trace.peak);
    // The allocator also counts headers and whole pages.
    assert!((counted..counted + (64 << 10)).contains(&peak.total_bytes.get()), "{counted}: {peak:#?}");
    assert_eq!((peak.phase, &*trace.blocks[peak.block.unwrap()].name), (Phase::Forward, "wasteful"));
    assert!(peak.categories.temporaries > Bytes::mib(30), "{peak:#?}");

    let weights = 4 * (WIDTH as u64 + 1) * (WIDTH as u64 + 3);
    let near = |found: Bytes, asked: u64| (asked..asked + (16 << 10)).contains(&found.get());
    assert!(near(peak.categories.weights, weights) && near(peak.categories.optimizer_state, 2 * weights));
    assert_eq!(peak.categories.gradients.get(), 0);
    assert!(near(trace.timeline.last().unwrap().categories.gradients, weights));

    let layer = &trace.blocks[0].layers[0];
    assert_eq!((&*layer.name, &*layer.cost.shape), ("first", &[ROWS, WIDTH][..]));
    assert!(layer.cost.output_bytes == Bytes::mib(1) && near(layer.cost.kept_bytes, 1 << 20), "{layer:#?}");
    Ok(())
}
