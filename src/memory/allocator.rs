//! The global allocator, which makes the resident size a function of the live bytes.
//!
//! `malloc` keeps or returns freed memory by rules of its own. Here large blocks are whole pages,
//! and freed ones stay only while the total is under a limit, so steps pay for few page faults and
//! the process never holds more than the larger of its live bytes and that limit.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::pages::{self, Cache};
use super::{Bytes, watch};

/// Blocks from this size up are whole pages; smaller ones go to `malloc`.
const LARGE: usize = 16 << 10;
/// What `malloc` adds to a block.
const HEADER: usize = 16;
/// Freed small blocks that are worth a `malloc_trim`.
const TRIM: usize = 256 << 10;

static LARGE_LIVE: AtomicUsize = AtomicUsize::new(0);
static SMALL_LIVE: AtomicUsize = AtomicUsize::new(0);
/// The most `SMALL_LIVE` has been since the last trim: what `malloc` may still hold.
static SMALL_HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static PEAK_RESERVED: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(0);
static CACHE: Mutex<Cache> = Mutex::new(Cache::new());

/// The allocator that a budget on CPU needs. Install it once, in the program's own crate:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: ckpt_train::Allocator = ckpt_train::Allocator::new();
/// # fn main() {}
/// ```
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Allocator;

impl Allocator {
    /// The allocator. All values of this type share the same counters.
    pub const fn new() -> Self {
        Self
    }

    /// Bytes in use now.
    pub fn allocated() -> Bytes {
        Bytes::new(live() as u64)
    }

    /// Bytes in use, plus freed ones that are kept for reuse.
    pub fn reserved() -> Bytes {
        Bytes::new((held() + cache().bytes()) as u64)
    }

    /// Gives the freed bytes that are kept for reuse back to the operating system.
    pub fn release() {
        cache().shrink_to(0);
        trim();
    }
}

fn cache() -> MutexGuard<'static, Cache> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn live() -> usize {
    LARGE_LIVE.load(Relaxed) + SMALL_LIVE.load(Relaxed)
}

fn held() -> usize {
    LARGE_LIVE.load(Relaxed) + SMALL_HELD.load(Relaxed)
}

fn enforce_limit(cache: &mut Cache) {
    cache.shrink_to(LIMIT.load(Relaxed).saturating_sub(held()));
}

fn trim() {
    SMALL_HELD.store(SMALL_LIVE.load(Relaxed), Relaxed);
    crate::sys::memory::trim_heap();
}

fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= pages::page_size()
}

/// What a block of this layout takes.
fn charge(layout: Layout) -> usize {
    if is_large(layout) { layout.size().next_multiple_of(pages::page_size()) } else { layout.size() + HEADER }
}

/// Whether this is the program's global allocator.
pub(crate) fn is_installed() -> bool {
    PEAK.load(Relaxed) > 0
}

/// Keeps freed pages only while they and the live bytes stay under `limit`.
pub(crate) fn cache_up_to(limit: Bytes) {
    LIMIT.store(usize::try_from(limit.get()).unwrap_or(usize::MAX), Relaxed);
    enforce_limit(&mut cache());
}

/// What a block of `size` bytes takes.
pub(crate) fn footprint(size: u64) -> u64 {
    if size >= LARGE as u64 {
        size.checked_next_multiple_of(pages::page_size() as u64).unwrap_or(u64::MAX)
    } else {
        size + HEADER as u64
    }
}

/// The most that [`footprint`] can add to `blocks` blocks of `bytes` in all.
pub(crate) fn most_rounding(bytes: u64, blocks: u64) -> u64 {
    let large = blocks.min(bytes / LARGE as u64);
    large * pages::page_size() as u64 + blocks * HEADER as u64
}

/// The allocated and the reserved bytes, each with its peak since this was last called.
pub(super) fn take_counters() -> [[Bytes; 2]; 2] {
    // The lock keeps another thread's large block from coming between a counter and its peak.
    let cache = cache();
    [(live(), &PEAK), (held() + cache.bytes(), &PEAK_RESERVED)]
        .map(|(now, peak)| [now, peak.swap(now, Relaxed).max(now)].map(|bytes| Bytes::new(bytes as u64)))
}

/// A block of whole pages, and whether they are fresh and therefore zero.
fn allocate_large(layout: Layout) -> (*mut u8, bool) {
    let length = charge(layout);
    watch::before_allocating(layout, length, live);
    let mut cache = cache();
    LARGE_LIVE.fetch_add(length, Relaxed);
    let reused = cache.take(length);
    let start = reused.or_else(|| {
        if held() > LIMIT.load(Relaxed) && SMALL_HELD.load(Relaxed) > SMALL_LIVE.load(Relaxed) + TRIM {
            trim();
        }
        enforce_limit(&mut cache);
        pages::map(length)
    });
    match start {
        Some(_) => PEAK.fetch_max(live(), Relaxed),
        None => LARGE_LIVE.fetch_sub(length, Relaxed),
    };
    PEAK_RESERVED.fetch_max(held() + cache.bytes(), Relaxed);
    (start.unwrap_or(0) as *mut u8, reused.is_none())
}

fn count_small(layout: Layout) {
    let size = charge(layout);
    watch::before_allocating(layout, size, live);
    let now = SMALL_LIVE.fetch_add(size, Relaxed) + size;
    if now > SMALL_HELD.load(Relaxed) {
        // In strides, so that a growing heap rarely takes the lock.
        SMALL_HELD.fetch_max(now + LARGE, Relaxed);
        let mut cache = cache();
        enforce_limit(&mut cache);
        PEAK_RESERVED.fetch_max(held() + cache.bytes(), Relaxed);
    }
    if live() > PEAK.load(Relaxed) {
        PEAK.fetch_max(live(), Relaxed);
    }
}

// SAFETY: a block is either `System`'s or pages that no other live block overlaps, and its layout
// alone tells which, at allocation and at release. Nothing here unwinds. A watch may allocate,
// or never return, but only before any lock is taken or count changed.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_large(layout) {
            return allocate_large(layout).0;
        }
        count_small(layout);
        // SAFETY: the caller's contract is `System`'s.
        let start = unsafe { System.alloc(layout) };
        if start.is_null() {
            SMALL_LIVE.fetch_sub(charge(layout), Relaxed);
        }
        start
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let (start, zero) = if is_large(layout) {
            allocate_large(layout)
        } else {
            // SAFETY: the caller's contract is `alloc`'s.
            (unsafe { self.alloc(layout) }, false)
        };
        if !zero && !start.is_null() {
            // SAFETY: the block is at least this long.
            unsafe { start.write_bytes(0, layout.size()) };
        }
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        let length = charge(layout);
        watch::after_freeing(layout, length);
        if is_large(layout) {
            let mut cache = cache();
            LARGE_LIVE.fetch_sub(length, Relaxed);
            // SAFETY: the caller gives up a block that `allocate_large` made with this length.
            unsafe { cache.put(start as usize, length) };
            enforce_limit(&mut cache);
        } else {
            SMALL_LIVE.fetch_sub(length, Relaxed);
            // SAFETY: `System` made this block, with this layout.
            unsafe { System.dealloc(start, layout) }
        }
    }
}
