//! Whether Linux runs the other systems' code, which only a build for tests can do.

/// The feature `sys-fallback` alone always does. With `sys-switch`, the environment decides.
///
/// The global allocator calls this, so it never allocates or panics.
pub(super) fn falls_back() -> bool {
    if cfg!(feature = "sys-switch") { asked_for() } else { cfg!(feature = "sys-fallback") }
}

fn asked_for() -> bool {
    // Read once, since pages that were divided cannot become whole mappings again.
    static ASKED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    // SAFETY: the name ends in a zero. Whoever changes the environment promises that no thread reads it.
    *ASKED.get_or_init(|| !unsafe { libc::getenv(c"CKPT_TRAIN_SYS_FALLBACK".as_ptr()) }.is_null())
}
