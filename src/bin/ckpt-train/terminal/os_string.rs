//! File names and arguments that arrive as bytes.

use std::ffi::OsString;

/// On Unix a name is any bytes, and stays as it is.
#[cfg(unix)]
pub(crate) fn from_bytes(bytes: Vec<u8>) -> OsString {
    std::os::unix::ffi::OsStringExt::from_vec(bytes)
}

/// Bytes that are not UTF-8 become a lone surrogate, so the result is still not text.
#[cfg(windows)]
pub(crate) fn from_bytes(bytes: Vec<u8>) -> OsString {
    const LONE_SURROGATE: u16 = 0xdc80;
    let mut wide = Vec::new();
    for chunk in bytes.utf8_chunks() {
        wide.extend(chunk.valid().encode_utf16());
        wide.extend(chunk.invalid().iter().map(|_| LONE_SURROGATE));
    }
    std::os::windows::ffi::OsStringExt::from_wide(&wide)
}
