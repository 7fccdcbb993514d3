//! Requests to stop: Ctrl-C, and SIGTERM or Windows' Ctrl-Break.

use std::ffi::c_int;
use std::io::Result;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::SIGINT;
use signal_hook::flag;

#[cfg(unix)]
const REQUESTS: [c_int; 2] = [SIGINT, signal_hook::consts::SIGTERM];
#[cfg(windows)]
const REQUESTS: [c_int; 2] = [SIGINT, signal_hook::consts::SIGBREAK];

/// What the handlers read and write.
#[derive(Clone, Default)]
pub(crate) struct Switches {
    /// Set by a request that does not end the process.
    pub requested: Arc<AtomicBool>,
    /// While this is set, any request ends the process at once.
    pub exit_on_request: Arc<AtomicBool>,
    /// While this is set, Ctrl-C does.
    pub exit_on_ctrl_c: Arc<AtomicBool>,
}

/// Installs the handlers. A process that they end exits with `status`.
pub(crate) fn register(switches: &Switches, status: u8) -> Result<Listener> {
    flag::register_conditional_shutdown(SIGINT, status.into(), switches.exit_on_ctrl_c.clone())?;
    for signal in REQUESTS {
        flag::register_conditional_shutdown(signal, status.into(), switches.exit_on_request.clone())?;
        flag::register(signal, switches.requested.clone())?;
    }
    // With any handler, passing a limit on file sizes is a write error rather than a kill.
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    Listener::new(switches)
}

/// Lets a thread sleep until the first request.
#[cfg(unix)]
pub(crate) struct Listener(std::os::unix::net::UnixStream);

#[cfg(unix)]
impl Listener {
    fn new(_: &Switches) -> Result<Self> {
        let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
        for signal in REQUESTS {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        Ok(Self(reader))
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        std::io::Read::read_exact(&mut self.0, &mut [0])
    }
}

/// Lets a thread sleep until the first request. A handler has no pipe to write to here, so it polls.
#[cfg(windows)]
pub(crate) struct Listener(Arc<AtomicBool>);

#[cfg(windows)]
impl Listener {
    fn new(switches: &Switches) -> Result<Self> {
        Ok(Self(switches.requested.clone()))
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        while !self.0.load(std::sync::atomic::Ordering::SeqCst) {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        Ok(())
    }
}
