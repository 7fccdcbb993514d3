//! Linux: `/proc`, control groups and huge pages.

use std::fs::read_to_string;
use std::path::Path;

use super::{cgroup, mmap};
pub(crate) use crate::sys::memory::mmap::{page_size, unmap};

const HUGE_PAGE: usize = 2 << 20;

pub(crate) fn mappings_divide() -> bool {
    true
}

pub(crate) fn map(length: usize) -> Option<usize> {
    let start = mmap::map(length)?;
    if length >= HUGE_PAGE {
        // A huge page never reaches outside a mapping, so it cannot add to the resident size.
        // SAFETY: advice on the mapping just made; a refusal changes nothing.
        unsafe { libc::madvise(start as *mut libc::c_void, length, libc::MADV_HUGEPAGE) };
    }
    Some(start)
}

pub(crate) fn trim_heap() {
    // SAFETY: `malloc_trim` has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The size after `key` at the start of a line, which is in KiB.
fn size_field(text: &str, key: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    let kib: u64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

fn status() -> Option<String> {
    // Not `read_to_string`: the first line is the program's name, cut to 15 bytes, so it may not be UTF-8.
    let bytes = std::fs::read("/proc/self/status").ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub(crate) fn resident() -> Option<(u64, u64)> {
    let status = status()?;
    let files = size_field(&status, "RssFile:").unwrap_or(0);
    Some((size_field(&status, "VmRSS:")?, files))
}

pub(crate) fn peak_resident() -> Option<u64> {
    size_field(&status()?, "VmHWM:")
}

pub(crate) fn code_size() -> Option<u64> {
    size_field(&status()?, "VmExe:")
}

/// The least of the machine's free memory and the room in the process's control groups.
pub(crate) fn available() -> Option<u64> {
    let machine = size_field(&read_to_string("/proc/meminfo").ok()?, "MemAvailable:")?;
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let room = cgroup::least_room(Path::new("/sys/fs/cgroup"), &membership);
    Some(room.map_or(machine, |room| room.min(machine)))
}
