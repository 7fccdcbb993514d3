//! What is printed, and the exit status.

pub(crate) mod os_string;
pub(crate) mod output;
pub(crate) mod progress;
pub(crate) mod status;
