//! Anonymous pages on any Unix.

use std::sync::OnceLock;

/// 4 KiB on x86-64, 16 KiB on Apple's processors, and up to 64 KiB on other Arm ones.
pub(crate) fn page_size() -> usize {
    static SIZE: OnceLock<usize> = OnceLock::new();
    // SAFETY: `sysconf` has no preconditions.
    *SIZE.get_or_init(|| usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096))
}

pub(crate) fn map(length: usize) -> Option<usize> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let kind = libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: a new anonymous mapping overlaps nothing.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), length, access, kind, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start as usize)
}

/// # Safety
/// The pages came from [`map`], and nothing uses them any more.
pub(crate) unsafe fn unmap(start: usize, length: usize) {
    // SAFETY: the caller gives the pages up.
    unsafe { libc::munmap(start as *mut libc::c_void, length) };
}
