//! A run's folder: who may write in it, and what is kept.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::folder::delete;
use super::lease::Eviction;
use super::steps::step_name;
use super::{CHECKSUMS, Draft, MODEL};
use crate::ops::transfer::check_room;
use crate::sys::folder::Lock;
use crate::{Bytes, Error, Result, sys};

/// A run's folder that no other process may write in. The lock ends with the process, however that ends.
pub struct RunFolder {
    path: PathBuf,
    /// Folders that were made for this run, innermost first. They go again if nothing is saved.
    created: Vec<PathBuf>,
    lock: Lock,
}

impl RunFolder {
    /// Creates the folder if need be. `None` if another process has it.
    pub fn claim(path: &Path) -> Result<Option<Self>> {
        let absent = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        let created = path.ancestors().take_while(absent).map(Path::to_owned).collect();
        let lock = std::fs::create_dir_all(path).and_then(|()| Lock::try_take(path));
        let lock = lock.map_err(|cause| unwritable(path, &cause))?;
        Ok(lock.map(|lock| Self { path: path.into(), created, lock }))
    }

    /// As it was claimed.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails now if a file of `largest` bytes cannot be made here, or the disk lacks `more` bytes.
    pub fn check_room(&self, largest: Bytes, more: Bytes) -> Result<()> {
        let partial = self.path.join(Draft::NAME);
        // The file is sparse, so this takes no time. Clearing it also clears what a killed run left.
        let probe = std::fs::create_dir_all(&partial)
            .and_then(|()| File::create(partial.join(MODEL))?.set_len(largest.get()));
        let cleared = self.clear_partial("leftover");
        probe.map_err(|cause| unwritable(&self.path, &cause)).and(cleared)?;
        let remedies = "lower checkpoint.keep, or set checkpoint.dir to another disk";
        check_room(&self.path, more, "this run's checkpoints need", remedies)
    }

    /// Begins the checkpoint of `step`.
    pub fn draft(&self, step: u64) -> Result<Draft> {
        Draft::begin(&self.path, self.path.join(step_name(step)))
    }

    /// Deletes a checkpoint unless another process is reading it. Says whether it did.
    pub fn remove_unless_in_use(&self, step: u64) -> Result<bool> {
        let Some(_eviction) = Eviction::begin(&self.path.join(step_name(step)).join(CHECKSUMS)) else {
            return Ok(false);
        };
        self.remove(step).map(|()| true)
    }

    /// Deletes a checkpoint. It loses its name first, so a kill never leaves half of one.
    pub fn remove(&self, step: u64) -> Result<()> {
        let folder = self.path.join(step_name(step));
        let partial = self.path.join(Draft::NAME);
        if folder.is_symlink() {
            return sys::folder::remove_link(&folder).map_err(Error::io(&folder));
        }
        match sys::folder::rename(&folder, &partial) {
            // Windows renames no folder that holds an open file, but it does delete the file.
            Err(cause) if sys::folder::is_in_use(&cause) => delete(&folder).map_err(Error::io(&folder)),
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
    pub fn set_aside(&self, step: u64, why: &str) -> Result<PathBuf> {
        self.rename(&self.path.join(step_name(step)), &format!("{why}-{}", step_name(step)))
    }

    /// Gives a file that is in the way another name.
    pub fn make_way(&self, name: &str) -> Result<PathBuf> {
        self.rename(&self.path.join(name), &format!("earlier-{name}"))
    }

    /// To `stem`, numbered if that is taken.
    fn rename(&self, folder: &Path, stem: &str) -> Result<PathBuf> {
        let names = std::iter::once(stem.to_owned()).chain((2..).map(|n: u64| format!("{stem}-{n}")));
        let unused = names.map(|name| self.path.join(name)).find(|path| !path.exists()).unwrap_or_default();
        sys::folder::rename(folder, &unused).map_err(Error::io(folder)).map(|()| unused)
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        self.lock.allow_removal();
        // This stops at the first that is not empty.
        let _ = self.created.iter().try_for_each(std::fs::remove_dir);
    }
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    let advice = "set checkpoint.dir to another folder, or checkpoint.save to false";
    Error::in_file(path, format!("cannot write checkpoints here: {cause}; {advice}"))
}
