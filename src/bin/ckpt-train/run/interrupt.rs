//! Ctrl-C and SIGTERM: they end the process at once until there is something to save.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ckpt_train::{Error, Processes, Result};

use super::signals::{self, Switches};
use crate::terminal::output::say;
use crate::terminal::status;

/// `timeout` and job schedulers send one signal twice, which must not count as impatience.
const ECHO: Duration = Duration::from_secs(1);

/// From now on, a signal only sets the flag that this gives, and runs `answer` in a thread of its own.
pub(crate) fn on_request(answer: impl FnOnce() + Send + 'static) -> Result<Arc<AtomicBool>> {
    let switches = Switches::default();
    let thread = signals::register(&switches, status::INTERRUPTED).and_then(|mut listener| {
        std::thread::Builder::new().name("signals".into()).spawn(move || listener.wait().map(|()| answer()))
    });
    thread.map(|_| switches.requested).map_err(Error::io(Path::new("the signal handlers")))
}

pub(crate) fn exit() -> ! {
    std::process::exit(status::INTERRUPTED.into())
}

pub(crate) struct Interrupt(Switches);

impl Interrupt {
    pub(crate) fn watch() -> Result<Self> {
        let switches = Switches::default();
        switches.exit_on_request.store(true, SeqCst);
        let listener = signals::register(&switches, status::INTERRUPTED);
        let mut listener = listener.map_err(Error::io(Path::new("the signal handlers")))?;
        // A second SIGTERM is never impatience: whoever sends it has SIGKILL for that.
        let impatient = switches.exit_on_ctrl_c.clone();
        // A step can take a minute, so a thread answers. Without one, the run still stops and saves.
        let _ = std::thread::Builder::new().name("signals".into()).spawn(move || {
            if listener.wait().is_ok() {
                say("interrupted: saving after this step; Ctrl-C again stops without saving");
                std::thread::sleep(ECHO);
                impatient.store(true, SeqCst);
            }
        });
        Ok(Self(switches))
    }

    /// From now on, a signal only makes [`Self::is_requested`] true.
    pub(crate) fn defer(&self) {
        self.0.exit_on_request.store(false, SeqCst);
    }

    /// In any of the `processes`, so that they all stop at the same step. Every one must ask.
    pub(super) fn is_requested(&self, processes: &Processes) -> Result<bool> {
        processes.any(self.0.requested.load(SeqCst))
    }
}
