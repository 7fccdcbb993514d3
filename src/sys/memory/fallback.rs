//! macOS and any other Unix: POSIX calls and the `sysinfo` crate.

use std::sync::{LazyLock, Mutex, PoisonError};

use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::program::resident_files;
pub(crate) use crate::sys::memory::mmap::{map, page_size, unmap};
pub(crate) use crate::sys::memory::program::code_size;
use crate::sys::switch::falls_back;

/// Any Unix can divide a mapping. The feature forgoes that, so that Linux can test what Windows runs.
pub(crate) fn mappings_divide() -> bool {
    !falls_back()
}

pub(crate) fn trim_heap() {
    #[cfg(target_vendor = "apple")]
    {
        unsafe extern "C" {
            fn malloc_zone_pressure_relief(zone: *mut libc::c_void, goal: usize) -> usize;
        }
        // SAFETY: a null zone means every zone, and a goal of zero as much as can be released.
        unsafe { malloc_zone_pressure_relief(std::ptr::null_mut(), 0) };
    }
}

pub(crate) fn resident() -> Option<(u64, u64)> {
    // Kept, since only the first look at a process is slow.
    static SYSTEM: LazyLock<Mutex<System>> = LazyLock::new(|| Mutex::new(System::new()));
    let mut system = SYSTEM.lock().unwrap_or_else(PoisonError::into_inner);
    let pid = Pid::from_u32(std::process::id());
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
    let resident = system.process(pid)?.memory();
    Some((resident, resident_files(resident)))
}

pub(crate) fn peak_resident() -> Option<u64> {
    const UNIT: u64 = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to room for one `rusage`.
    if unsafe { libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) } != 0 {
        return None;
    }
    // SAFETY: it holds only integers, which began as zeros.
    let usage = unsafe { usage.assume_init() };
    Some(u64::try_from(usage.ru_maxrss).ok()? * UNIT)
}

pub(crate) fn available() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    // Zero is `sysinfo`'s answer on a system that it does not know.
    Some(system.available_memory()).filter(|&bytes| bytes > 0)
}
