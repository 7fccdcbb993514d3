//! Estimates of the program's code, for systems that do not report it.

use std::sync::LazyLock;

/// A larger file is mostly debugging information, which is never resident.
const LARGEST: u64 = 64 << 20;

/// The length of the program's file, which bounds its code.
pub(crate) fn code_size() -> Option<u64> {
    static SIZE: LazyLock<Option<u64>> = LazyLock::new(|| {
        let file = std::env::current_exe().ok()?.metadata().ok()?;
        Some(file.len().min(LARGEST))
    });
    *SIZE
}

/// How much of `resident` to count as mapped files: half of the program's.
pub(super) fn resident_files(resident: u64) -> u64 {
    resident.min(code_size().unwrap_or(0) / 2)
}
