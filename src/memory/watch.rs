//! Counts what one thread allocates while it runs a user's code, and stops that code at a ceiling.
//!
//! Other threads' allocations are left out, so that a data loader cannot disturb a measurement.

use std::alloc::Layout;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::stoppable::{self, Brake};
use crate::Bytes;

/// Numbers of 16 and 32 bits are aligned to at most this. Bookkeeping is aligned to more, as 64-bit numbers are.
const ELEMENT_ALIGNMENT: usize = 4;
/// Only the buffers in which Candle's matrix product packs its operands are aligned to this much.
const PACKING_ALIGNMENT: usize = 32;
/// A longer curve is given up, since it takes memory too.
const LONGEST_CURVE: usize = 16 << 10;
/// A block under this size may pass the ceiling by [`SLACK`], so that a stop nearly always falls on a tensor.
const TENSOR: usize = 16 << 10;
const SLACK: usize = 512 << 10;
/// Before a stop, other threads get this many milliseconds to free what they hold.
const PATIENCE: u32 = 200;

/// How many threads are being watched, and the largest block that Rayon's workers have made meanwhile.
static WATCHES: AtomicUsize = AtomicUsize::new(0);
static WORKER_BLOCK: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// It has no destructor, since registering one would allocate inside the allocator.
    static WATCH: Cell<Option<ManuallyDrop<Box<Watch>>>> = const { Cell::new(None) };
}

/// A count that starts from zero. It goes below zero if older blocks are freed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Level {
    pub now: i64,
    pub peak: i64,
}

impl Level {
    fn change(&mut self, by: i64) {
        self.now += by;
        self.peak = self.peak.max(self.now);
    }
}

/// What the watched code allocated.
#[derive(Debug, Default)]
pub(crate) struct Usage {
    /// All of it, in the bytes that the allocator charges.
    pub total: Level,
    /// The bytes that were asked for, by kind.
    pub elements: Level,
    pub bookkeeping: Level,
    /// Masks, and text: Candle reads the processor's description again for every product.
    pub bytes: Level,
    pub packing: Level,
    /// All the elements that were ever allocated.
    pub turnover: u64,
    /// How many blocks of elements there are.
    pub blocks: Level,
    /// Each local maximum of `elements`, with the `bytes` of that moment. `None` if it was not asked for, or grew too long.
    pub curve: Option<Vec<i64>>,
    /// The largest block of numbers that one of Rayon's workers made meanwhile, as Candle's convolution has them do.
    pub worker_block: u64,
}

/// The work was about to pass the ceiling, and will never go on. What it had allocated stays allocated.
#[derive(Debug)]
pub(crate) struct Stopped {
    pub held: Bytes,
    pub refused: Bytes,
}

struct Watch {
    usage: Usage,
    /// The curve's next point, if `elements` last went up.
    rise: Option<i64>,
    /// On the whole process's live bytes.
    ceiling: usize,
    brake: Brake<Stopped>,
}

impl Watch {
    fn end_rise(&mut self) {
        if let Some(height) = self.rise.take() {
            self.usage.curve.take_if(|curve| curve.len() == LONGEST_CURVE);
            if let Some(curve) = &mut self.usage.curve {
                curve.push(height);
            }
        }
    }

    /// `sign` is 1 for a new block, and -1 for one that is freed.
    fn count(&mut self, layout: Layout, footprint: usize, sign: i64) {
        let bytes = sign * layout.size() as i64;
        self.usage.total.change(sign * footprint as i64);
        if layout.align() >= PACKING_ALIGNMENT {
            self.usage.packing.change(bytes);
        } else if layout.align() > ELEMENT_ALIGNMENT {
            self.usage.bookkeeping.change(sign * footprint as i64);
        } else if layout.align() == 1 {
            self.usage.bytes.change(bytes);
        } else {
            self.usage.elements.change(bytes);
            self.usage.blocks.change(sign);
            if sign > 0 {
                self.usage.turnover += bytes as u64;
                self.rise = Some(self.usage.elements.now + self.usage.bytes.now);
            } else {
                self.end_rise();
            }
        }
    }

    fn has_room(&self, footprint: usize, live: fn() -> usize) -> bool {
        let slack = if footprint < TENSOR { SLACK } else { 0 };
        let fits = || live().saturating_add(footprint) <= self.ceiling.saturating_add(slack);
        for _ in 0..PATIENCE {
            if fits() {
                return true;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        fits()
    }
}

/// Tells this thread's watch of a block that is about to be made. If that stops the work, this never returns.
pub(super) fn before_allocating(layout: Layout, footprint: usize, live: fn() -> usize) {
    if WATCHES.load(Relaxed) == 0 {
        return;
    }
    // While the watch is out of its cell, its own allocations are not counted.
    let Some(mut watch) = WATCH.take() else {
        let holds_numbers = (2..PACKING_ALIGNMENT).contains(&layout.align());
        if holds_numbers && footprint >= TENSOR && rayon::current_thread_index().is_some() {
            WORKER_BLOCK.fetch_max(footprint, Relaxed);
        }
        return;
    };
    if !watch.has_room(footprint, live) && !std::thread::panicking() {
        let held = Bytes::new(watch.usage.total.now.max(0) as u64);
        // SAFETY: a watch is in this thread's cell only while its work is the one that runs.
        unsafe { watch.brake.stop(Stopped { held, refused: Bytes::new(footprint as u64) }) };
    }
    watch.count(layout, footprint, 1);
    WATCH.set(Some(watch));
}

pub(super) fn after_freeing(layout: Layout, footprint: usize) {
    if WATCHES.load(Relaxed) > 0
        && let Some(mut watch) = WATCH.take()
    {
        watch.count(layout, footprint, -1);
        WATCH.set(Some(watch));
    }
}

/// Puts back the thread's earlier watch, however the work ends.
struct Scope(Option<ManuallyDrop<Box<Watch>>>);

impl Scope {
    fn enter() -> Self {
        if WATCHES.fetch_add(1, Relaxed) == 0 {
            WORKER_BLOCK.store(0, Relaxed);
        }
        Self(WATCH.take())
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        WATCH.set(self.0.take());
        WATCHES.fetch_sub(1, Relaxed);
    }
}

/// How to watch.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// On [`Allocator::allocated`](crate::Allocator::allocated).
    pub ceiling: Option<Bytes>,
    pub keeps_curve: bool,
}

/// Runs `work` on this thread, unless and until it is about to pass the ceiling.
pub(crate) fn run<T: 'static>(
    limits: Limits,
    work: impl FnOnce() -> T + 'static,
) -> Result<(T, Usage), Stopped> {
    let _scope = Scope::enter();
    let ceiling = limits.ceiling.and_then(|bytes| usize::try_from(bytes.get()).ok()).unwrap_or(usize::MAX);
    stoppable::run(move |brake| {
        let usage = Usage { curve: limits.keeps_curve.then(Vec::new), ..Usage::default() };
        WATCH.set(Some(ManuallyDrop::new(Box::new(Watch { usage, rise: None, ceiling, brake }))));
        // A panic takes the watch away as well, before the stack that its brake points into is gone.
        let _remover = Remover;
        let result = work();
        let usage = Remover::take().map(|mut watch| {
            watch.end_rise();
            Usage { worker_block: WORKER_BLOCK.load(Relaxed) as u64, ..watch.usage }
        });
        (result, usage.unwrap_or_default())
    })
}

/// Takes this thread's watch away.
struct Remover;

impl Remover {
    fn take() -> Option<Box<Watch>> {
        WATCH.take().map(ManuallyDrop::into_inner)
    }
}

impl Drop for Remover {
    fn drop(&mut self) {
        Self::take();
    }
}
