//! What a trainer has guessed or passed over, for its user to hear.

use std::io::Write;

#[derive(Default)]
pub(super) struct Notices {
    pub all: Vec<String>,
    /// Whether the program prints them itself.
    pub quiet: bool,
    /// Whether the user has asked for nothing on standard error.
    pub silent: bool,
}

impl Notices {
    pub(super) fn new(quiet: bool) -> Self {
        Self { quiet, ..Self::default() }
    }

    pub(super) fn add(&mut self, notice: String) {
        self.tell(&notice);
        self.all.push(notice);
    }

    /// Writes a notice without keeping it.
    pub(super) fn tell(&self, notice: &str) {
        if !self.quiet && !self.silent {
            // Names from a user's files may hold control characters.
            let shown = notice.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
            // Nobody is left to tell if this fails.
            let _ = writeln!(std::io::stderr(), "ckpt-train: note: {shown}");
        }
    }
}
