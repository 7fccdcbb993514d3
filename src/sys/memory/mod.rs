//! Whole pages, and what the system says of memory. All sizes are bytes.
//!
//! Each system's file has the same items:
//!
//! | Item | Gives |
//! |---|---|
//! | `page_size` | The unit of `map` |
//! | `map` | The address of fresh, zeroed pages, or `None` if there are none |
//! | `unmap` | Pages back to the system, so that they stop being resident |
//! | `mappings_divide` | Whether `unmap` takes any range of pages, and not only one whole mapping |
//! | `trim_heap` | The free parts of the system allocator's heap back, where that can be asked for |
//! | `resident` | The resident size now, and the part of it that is mapped files |
//! | `peak_resident` | The highest that the resident size has been |
//! | `code_size` | The size of the program's own code, resident or not |
//! | `available` | What this process can still take |
//!
//! The global allocator calls the first five, so they never allocate or panic.

#[cfg(target_os = "linux")]
mod cgroup;
#[cfg(all(target_os = "linux", feature = "sys-fallback"))]
mod either;
#[cfg(all(unix, any(not(target_os = "linux"), feature = "sys-fallback")))]
mod fallback;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(unix)]
mod mmap;
#[cfg(any(not(target_os = "linux"), feature = "sys-fallback"))]
mod program;
#[cfg(windows)]
mod windows;

#[cfg(all(target_os = "linux", feature = "sys-fallback"))]
use either as system;
#[cfg(all(unix, not(target_os = "linux")))]
use fallback as system;
#[cfg(all(target_os = "linux", not(feature = "sys-fallback")))]
use linux as system;
pub(crate) use system::{
    available, code_size, map, mappings_divide, page_size, peak_resident, resident, trim_heap, unmap,
};
#[cfg(windows)]
use windows as system;
