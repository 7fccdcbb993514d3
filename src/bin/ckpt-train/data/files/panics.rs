//! Runs another crate's code on a user's file, where a panic means that the file is at fault.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Gives a panic's message as the error. Whatever `work` was changing must not be used after that.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    // The command's own hook reports a bug and exits, so it must not hear of these.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !CATCHING.get() {
                report(panic);
            }
        }));
    });
    let outer = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    outcome.map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().map_or("it failed", |message| message).into(),
    })
}
