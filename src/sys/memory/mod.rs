//! Whole pages, and what the system says of memory. All sizes are bytes.
//!
//! Each system's file has the same items:
//!
//! | Item | Gives |
//! |---|---|
//! | `page_size` | The unit of `map` |
//! | `map` | The address of fresh, zeroed pages, or `None` if there are none |
//! | `unmap` | Pages back to the system, so that they stop being resident |
//! | `MAPPINGS_DIVIDE` | Whether `unmap` takes any range of pages, and not only one whole mapping |
//! | `trim_heap` | The free parts of the system allocator's heap back, where that can be asked for |
//! | `resident` | The resident size now, and the part of it that is mapped files |
//! | `peak_resident` | The highest that the resident size has been |
//! | `code_size` | The size of the program's own code, resident or not |
//! | `available` | What this process can still take |
//!
//! The global allocator calls the first five, so they never allocate or panic.

#[cfg(all(target_os = "linux", not(feature = "sys-fallback")))]
mod cgroup;
#[cfg(unix)]
mod mmap;
#[cfg(any(not(target_os = "linux"), feature = "sys-fallback"))]
mod program;
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(all(target_os = "linux", not(feature = "sys-fallback")), path = "linux.rs")]
#[cfg_attr(all(unix, any(not(target_os = "linux"), feature = "sys-fallback")), path = "fallback.rs")]
mod system;

pub(crate) use system::{
    MAPPINGS_DIVIDE, available, code_size, map, page_size, peak_resident, resident, trim_heap, unmap,
};
