//! Keeps a run from deleting a checkpoint that another process is reading.
//!
//! Readers share a lock on one of its files, and the run takes that lock alone before it deletes. A lock ends
//! with its process. Where a file system has no locks, both sides go ahead without.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

/// Lasts until it is ended, or its last clone is dropped.
#[derive(Clone, Debug, Default)]
pub(super) struct Lease(Arc<Mutex<Option<File>>>);

impl Lease {
    /// `None` if the checkpoint is being deleted.
    pub(crate) fn take(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| File::open(path).ok()).flatten();
        if let Some(Err(TryLockError::WouldBlock)) = file.as_ref().map(File::try_lock_shared) {
            // The folder is about to lose its name.
            std::thread::sleep(std::time::Duration::from_millis(1));
            return None;
        }
        Some(Self(Arc::new(Mutex::new(file))))
    }

    pub(crate) fn end(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// While this lasts, no lease is given.
pub(super) struct Eviction {
    _lock: Option<File>,
}

impl Eviction {
    /// `None` if the checkpoint is leased.
    pub(super) fn begin(path: &Path) -> Option<Self> {
        // NFS gives this kind of lock only on a file that is open for writing.
        let file = path.is_file().then(|| File::options().read(true).write(true).open(path).ok()).flatten();
        if let Some(Err(TryLockError::WouldBlock)) = file.as_ref().map(File::try_lock) {
            return None;
        }
        // Windows renames no folder while a file in it is open, be it this one or a reader's.
        Some(Self { _lock: file.filter(|_| !cfg!(windows)) })
    }
}
