//! Linux in a build for tests: its own code or the fallback's, as [`falls_back`] says.

use super::{fallback, linux};
use crate::sys::switch::falls_back;

/// Defines each function as a call of the chosen system's.
macro_rules! either {
    ($(fn $name:ident($($argument:ident: $kind:ty)?) $(-> $result:ty)?;)*) => {$(
        pub(crate) fn $name($($argument: $kind)?) $(-> $result)? {
            if falls_back() { fallback::$name($($argument)?) } else { linux::$name($($argument)?) }
        }
    )*};
}

either! {
    fn page_size() -> usize;
    fn map(length: usize) -> Option<usize>;
    fn mappings_divide() -> bool;
    fn trim_heap();
    fn resident() -> Option<(u64, u64)>;
    fn peak_resident() -> Option<u64>;
    fn code_size() -> Option<u64>;
    fn available() -> Option<u64>;
}

/// # Safety
/// The pages came from [`map`], and nothing uses them any more.
pub(crate) unsafe fn unmap(start: usize, length: usize) {
    // SAFETY: the caller gives the pages up, and the system that mapped them is still the chosen one.
    unsafe { if falls_back() { fallback::unmap(start, length) } else { linux::unmap(start, length) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_chooses_the_system() {
        let asked = std::env::var_os("CKPT_TRAIN_SYS_FALLBACK").is_some();
        let expected = asked || !cfg!(feature = "sys-switch");
        assert_eq!(mappings_divide(), !expected);
        assert_eq!(code_size(), if expected { fallback::code_size() } else { linux::code_size() });
    }
}
