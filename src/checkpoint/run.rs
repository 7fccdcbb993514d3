//! A run's folder: who may write in it, and what is kept.

use std::ffi::CString;
use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::folder::delete;
use super::lease::Eviction;
use super::steps::step_name;
use super::{CHECKSUMS, Draft, MODEL};
use crate::{Bytes, Error, Result};

/// A run's folder that no other process may write in. The lock ends with the process, however that ends.
pub(crate) struct RunFolder {
    path: PathBuf,
    /// Folders that were made for this run, innermost first. They go again if nothing is saved.
    created: Vec<PathBuf>,
    _lock: File,
}

impl RunFolder {
    /// Creates the folder if need be. `None` if another process has it.
    pub(crate) fn claim(path: &Path) -> Result<Option<Self>> {
        let absent = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        let created = path.ancestors().take_while(absent).map(Path::to_owned).collect();
        let lock = std::fs::create_dir_all(path).and_then(|()| File::open(path));
        let lock = lock.map_err(|cause| unwritable(path, &cause))?;
        // Any other error comes from a file system with no locks, which is no reason not to train.
        let busy = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        Ok((!busy).then(|| Self { path: path.into(), created, _lock: lock }))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Fails now if a file of `largest` bytes cannot be made here, or the disk lacks `more` bytes.
    pub(crate) fn check_room(&self, largest: Bytes, more: Bytes) -> Result<()> {
        let partial = self.path.join(Draft::NAME);
        // The file is sparse, so this takes no time. Clearing it also clears what a killed run left.
        let probe = std::fs::create_dir_all(&partial)
            .and_then(|()| File::create(partial.join(MODEL))?.set_len(largest.get()));
        let cleared = self.clear_partial("leftover");
        probe.map_err(|cause| unwritable(&self.path, &cause)).and(cleared)?;
        match free_space(&self.path).filter(|&free| free < more) {
            Some(free) => Err(Error::io(&self.path)(io::Error::new(
                ErrorKind::StorageFull,
                format!(
                    "the disk is too full: it has {free} of space free, and this run's checkpoints need {more}; \
                     free some, lower checkpoint.keep, or set checkpoint.dir to another disk"
                ),
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn draft(&self, step: u64) -> Result<Draft> {
        Draft::begin(&self.path, self.path.join(step_name(step)))
    }

    /// Deletes a checkpoint unless another process is reading it. Says whether it did.
    pub(crate) fn remove_unless_in_use(&self, step: u64) -> Result<bool> {
        let Some(_eviction) = Eviction::begin(&self.path.join(step_name(step)).join(CHECKSUMS)) else {
            return Ok(false);
        };
        self.remove(step).map(|()| true)
    }

    /// Deletes a checkpoint. It loses its name first, so a kill never leaves half of one.
    pub(crate) fn remove(&self, step: u64) -> Result<()> {
        let folder = self.path.join(step_name(step));
        let partial = self.path.join(Draft::NAME);
        if folder.is_symlink() {
            return std::fs::remove_file(&folder).map_err(Error::io(&folder));
        }
        match std::fs::rename(&folder, &partial) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(&folder)(cause)),
            _ => self.clear_partial(&format!("leftover-{}", step_name(step))),
        }
    }

    /// Files that are not a checkpoint's own stay, in a folder called `leftover`.
    fn clear_partial(&self, leftover: &str) -> Result<()> {
        let partial = self.path.join(Draft::NAME);
        match delete(&partial) {
            Err(cause) if cause.kind() == ErrorKind::DirectoryNotEmpty => {
                self.rename(&partial, leftover).map(drop)
            }
            other => other.map_err(Error::io(&partial)),
        }
    }

    /// Takes a checkpoint out of the run without deleting it, and gives its new name.
    pub(crate) fn set_aside(&self, step: u64, why: &str) -> Result<PathBuf> {
        self.rename(&self.path.join(step_name(step)), &format!("{why}-{}", step_name(step)))
    }

    /// Gives a file that is in the way another name.
    pub(crate) fn make_way(&self, name: &str) -> Result<PathBuf> {
        self.rename(&self.path.join(name), &format!("earlier-{name}"))
    }

    /// To `stem`, numbered if that is taken.
    fn rename(&self, folder: &Path, stem: &str) -> Result<PathBuf> {
        let names = std::iter::once(stem.to_owned()).chain((2..).map(|n: u64| format!("{stem}-{n}")));
        let unused = names.map(|name| self.path.join(name)).find(|path| !path.exists()).unwrap_or_default();
        std::fs::rename(folder, &unused).map_err(Error::io(folder)).map(|()| unused)
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // This stops at the first that is not empty.
        let _ = self.created.iter().try_for_each(std::fs::remove_dir);
    }
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    let advice = "set checkpoint.dir to another folder, or checkpoint.save to false";
    Error::in_file(path, format!("cannot write checkpoints here: {cause}; {advice}"))
}

/// `None` where the file system does not say.
fn free_space(folder: &Path) -> Option<Bytes> {
    let name = CString::new(folder.as_os_str().as_bytes()).ok()?;
    let mut about = std::mem::MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the name ends in a zero, and a call that succeeds has filled `about`.
    let about =
        unsafe { (libc::statvfs(name.as_ptr(), about.as_mut_ptr()) == 0).then(|| about.assume_init()) }?;
    let free = u128::from(about.f_bavail) * u128::from(about.f_frsize);
    u64::try_from(free).ok().filter(|_| about.f_blocks > 0).map(Bytes::new)
}
