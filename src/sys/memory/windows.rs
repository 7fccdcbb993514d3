//! Windows: virtual memory and the working set.

use std::ffi::c_void;

use windows_sys::Win32::System::Memory::{
    GetProcessHeap, HeapCompact, MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc,
    VirtualFree,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::program::resident_files;
pub(crate) use crate::sys::memory::program::code_size;

/// `VirtualFree` releases one whole mapping or nothing.
pub(crate) fn mappings_divide() -> bool {
    false
}

/// The same on x86-64 and Arm. Mappings start 64 KiB apart, but the gaps are only addresses.
pub(crate) fn page_size() -> usize {
    4096
}

pub(crate) fn map(length: usize) -> Option<usize> {
    // SAFETY: with no address given, the new pages overlap nothing.
    let start = unsafe { VirtualAlloc(std::ptr::null(), length, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) };
    (!start.is_null()).then_some(start as usize)
}

/// # Safety
/// The pages are exactly those of one call of [`map`], and nothing uses them any more.
pub(crate) unsafe fn unmap(start: usize, _length: usize) {
    // SAFETY: the caller gives the mapping up, and `MEM_RELEASE` asks for a length of zero.
    unsafe { VirtualFree(start as *mut c_void, 0, MEM_RELEASE) };
}

pub(crate) fn trim_heap() {
    // SAFETY: the process's heap lives as long as the process, and takes its own lock.
    unsafe { HeapCompact(GetProcessHeap(), 0) };
}

fn counters() -> Option<PROCESS_MEMORY_COUNTERS> {
    let size = size_of::<PROCESS_MEMORY_COUNTERS>() as u32;
    let mut counters = PROCESS_MEMORY_COUNTERS { cb: size, ..Default::default() };
    // SAFETY: the process's own handle is always valid, and `counters` has the size that is given.
    let done = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) };
    (done != 0).then_some(counters)
}

pub(crate) fn resident() -> Option<(u64, u64)> {
    let resident = counters()?.WorkingSetSize as u64;
    Some((resident, resident_files(resident)))
}

pub(crate) fn peak_resident() -> Option<u64> {
    Some(counters()?.PeakWorkingSetSize as u64)
}

/// The less of the free memory and what can still be committed, since Windows never overcommits.
pub(crate) fn available() -> Option<u64> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: `status` holds its own length, as the call requires.
    let done = unsafe { GlobalMemoryStatusEx(&mut status) };
    (done != 0).then(|| status.ullAvailPhys.min(status.ullAvailPageFile))
}
