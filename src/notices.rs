//! Where the things go that a user should hear of, but that stop nothing.

use std::io::Write;
use std::rc::Rc;

type Listener = Rc<dyn Fn(&str)>;

/// A sink for notices, which a builder is given. By default it writes each on standard error.
///
/// ```
/// let logged = ckpt_train::Notices::new(|notice| println!("[training] {notice}"));
/// ```
#[derive(Clone)]
pub struct Notices {
    listener: Option<Listener>,
    kept: Vec<String>,
}

impl Notices {
    /// Calls `listener` with each notice as it comes up.
    pub fn new(listener: impl Fn(&str) + 'static) -> Self {
        Self { listener: Some(Rc::new(listener)), kept: Vec::new() }
    }

    pub(crate) fn silent() -> Self {
        Self { listener: None, kept: Vec::new() }
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.listener.is_none()
    }

    /// Passes a notice on without keeping it.
    pub(crate) fn tell(&self, notice: &str) {
        if let Some(listener) = &self.listener {
            listener(notice);
        }
    }

    pub(crate) fn all(&self) -> &[String] {
        &self.kept
    }
}

impl Extend<String> for Notices {
    fn extend<I: IntoIterator<Item = String>>(&mut self, notices: I) {
        for notice in notices {
            self.tell(&notice);
            self.kept.push(notice);
        }
    }
}

impl Default for Notices {
    fn default() -> Self {
        Self::new(|notice| {
            // Names from a user's files may hold control characters.
            let shown = notice.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
            // Nobody is left to tell if this fails.
            let _ = writeln!(std::io::stderr(), "ckpt-train: note: {shown}");
        })
    }
}

impl std::fmt::Debug for Notices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(&self.kept).finish()
    }
}
