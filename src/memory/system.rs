//! What the operating system says of this process's memory, and of what is left for it.

use super::Bytes;
use crate::sys::memory as os;

/// The resident size now, and the part of it that is mapped files, such as the program itself.
pub(crate) fn resident() -> Option<(Bytes, Bytes)> {
    os::resident().map(|(resident, files)| (Bytes::new(resident), Bytes::new(files)))
}

/// The size of the program's own code, resident or not.
pub(super) fn code_size() -> Bytes {
    Bytes::new(os::code_size().unwrap_or(0))
}

/// The highest the resident size has been.
pub(crate) fn peak_resident() -> Option<Bytes> {
    os::peak_resident().map(Bytes::new)
}

/// What this process can still take, within any container's limit.
pub(crate) fn available() -> Option<Bytes> {
    os::available().map(Bytes::new)
}
