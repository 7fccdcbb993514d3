//! Every call to the operating system that the standard library does not make portable.

pub(crate) mod file;
