//! The one error type of the crate.

use std::path::{Path, PathBuf};

use crate::Bytes;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. Each message says what, where, and what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A flag, config, data file, checkpoint or batch cannot be used.
    #[error("{0}")]
    Input(String),
    /// A model is put together wrongly: shapes that disagree, or a name that nothing writes.
    #[error("{0}")]
    Model(String),
    /// No plan fits the budget.
    #[error("{0}")]
    Budget(Shortfall),
    /// An allocation was refused, by the budget's guard or by the device.
    #[error("{0}")]
    OutOfMemory(String),
    /// The loss or the gradients stayed NaN or infinite, step after step.
    #[error("{0}")]
    Diverged(String),
    /// A file could not be written, or failed while it was being read.
    #[error("{}: {source}", shown(path))]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The operating system's reason.
        source: std::io::Error,
    },
    /// Candle or the device refused an operation.
    #[error(transparent)]
    Candle(candle_core::Error),
}

/// Why a budget is too small.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Shortfall {
    /// What fills the budget, and what would lower it.
    pub message: String,
    /// The smallest budget that would do, if that is known.
    pub minimum: Option<Bytes>,
}

/// Without any backtrace, whose symbols take tens of MiB to look up.
pub(crate) fn message_of(cause: &candle_core::Error) -> String {
    match cause {
        candle_core::Error::WithBacktrace { inner, .. } => message_of(inner),
        candle_core::Error::Context { inner, context } => format!("{context}: {}", message_of(inner)),
        candle_core::Error::WithPath { inner, path } => format!("{}: {}", shown(path), message_of(inner)),
        other => other.to_string(),
    }
}

impl From<candle_core::Error> for Error {
    /// Picks out a full GPU, wherever it shows. Candle boxes and wraps these errors in several
    /// ways, and the status's name is what they all keep.
    fn from(cause: candle_core::Error) -> Self {
        const FULL: [&str; 5] = [
            "CUDA_ERROR_OUT_OF_MEMORY",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CURAND_STATUS_ALLOCATION_FAILED",
            "CUDNN_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        ];
        let message = message_of(&cause);
        match FULL.iter().find(|status| message.contains(**status)) {
            Some(status) => Self::OutOfMemory(format!(
                "the GPU is out of memory ({status}); see with nvidia-smi what else is using it"
            )),
            None => Self::Candle(cause),
        }
    }
}

impl Error {
    /// An [`Error::Budget`] with no known minimum.
    pub fn budget(message: impl Into<String>) -> Self {
        Self::Budget(Shortfall { message: message.into(), minimum: None })
    }

    /// The same error, with its message rewritten if it is an [`Error::Budget`].
    #[must_use]
    pub fn reword_budget(self, reword: impl FnOnce(&str) -> String) -> Self {
        match self {
            Self::Budget(shortfall) => {
                Self::Budget(Shortfall { message: reword(&shortfall.message), ..shortfall })
            }
            other => other,
        }
    }

    /// The smallest budget that would do, if this is a refusal to build in a smaller one.
    ///
    /// `None` also if the budget was too small even to measure a [`Foreign`](crate::layers::Foreign) module.
    pub fn minimum_budget(&self) -> Option<Bytes> {
        if let Self::Budget(shortfall) = self { shortfall.minimum } else { None }
    }

    /// For `map_err`: a failure of the machine (a full disk, say) while working on `path`.
    pub fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self + '_ {
        |source| Self::Io { path: path.to_owned(), source }
    }

    /// A fault in a file that the user gave.
    pub fn in_file(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::Input(format!("{}: {cause}", shown(path)))
    }
}

/// A file's name for a message. Its control characters are escaped, so that it cannot start a line of its own.
pub(crate) fn shown(path: impl AsRef<Path>) -> String {
    let mut name = String::new();
    for character in path.as_ref().to_string_lossy().chars() {
        if character.is_control() {
            name.extend(character.escape_default());
        } else {
            name.push(character);
        }
    }
    name
}

/// Returns [`Error::Model`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Model(format!($($message)+)));
        }
    };
}
pub(crate) use require;
