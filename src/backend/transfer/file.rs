//! The files behind offloading: frozen weights that must not change, and a scratch file that has no name.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

use crate::memory::system;
use crate::sys::file::FileExt;
use crate::{Bytes, Error, Result, sys};

/// How much is written between two looks at the memory that is left for dirty pages.
const WRITTEN_BETWEEN_LOOKS: u64 = 16 << 20;

/// The bytes that one thread copies at a time.
const PIECE: usize = 256 << 10;

/// A file's length, and when it was last written.
type Stamp = (u64, Option<SystemTime>);

fn stamp(file: &File) -> io::Result<Stamp> {
    file.metadata().map(|about| (about.len(), about.modified().ok()))
}

#[derive(Debug)]
pub(crate) struct OffloadFile {
    file: File,
    /// Of the weights, or of the scratch file's folder.
    path: PathBuf,
    /// What a file of weights was like when it was opened.
    stamp: Option<Stamp>,
    /// Of a scratch file: its length, and what has been written since it was last synced.
    len: AtomicU64,
    unsynced: AtomicU64,
}

impl OffloadFile {
    fn new(file: File, path: &Path, stamp: Option<Stamp>) -> Self {
        Self { file, path: path.into(), stamp, len: AtomicU64::new(0), unsynced: AtomicU64::new(0) }
    }

    /// It may be renamed or deleted meanwhile, but reads fail once it has been written to.
    pub(crate) fn of_weights(file: File, path: &Path) -> Result<Self> {
        let stamp = stamp(&file).map_err(Error::io(path))?;
        Ok(Self::new(file, path, Some(stamp)))
    }

    /// An empty file in `folder`, which the system deletes however the process ends.
    pub(super) fn scratch(folder: &Path) -> Result<Self> {
        let made = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        let unwritable = |cause| Error::in_file(folder, format!("cannot offload to this folder: {cause}"));
        Ok(Self::new(made.map_err(unwritable)?, folder, None))
    }

    /// Adds `bytes` of zeros to a scratch file, and gives their offset. The disk sets the room aside now if it can.
    pub(super) fn grow(&self, bytes: u64) -> Result<u64> {
        let start = self.len.load(Relaxed);
        let end = start.saturating_add(bytes).next_multiple_of(4096);
        sys::file::extend(&self.file, start, end).map_err(|cause| self.scratch_fault(cause))?;
        self.len.store(end, Relaxed);
        Ok(start)
    }

    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let outcome = self.file.read_exact_at(buffer, offset);
        let Some(then) = self.stamp else { return outcome.map_err(|cause| self.scratch_fault(cause)) };
        // Afterwards, so that a change during the read is seen too.
        let now = stamp(&self.file).map_err(Error::io(&self.path))?;
        if now == then {
            return outcome.map_err(Error::io(&self.path));
        }
        let change =
            if now.0 < then.0 { format!("cut from {} to {} bytes", then.0, now.0) } else { "changed".into() };
        Err(Error::in_file(
            &self.path,
            format!(
                "these weights were {change} while they were in use; put the file back as it was, and resume"
            ),
        ))
    }

    /// Whether these are weights that the system has in memory, to judge by their middle and their end.
    pub(super) fn is_at_hand(&self, offset: u64, bytes: u64) -> bool {
        let samples = [bytes / 2, bytes.saturating_sub(1)];
        self.stamp.is_some() && samples.iter().all(|at| sys::file::is_cached(&self.file, offset + at))
    }

    /// As [`Self::read`], with every core copying a share.
    pub(crate) fn read_together(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let pieces: Vec<_> = buffer.chunks_mut(PIECE).map(Mutex::new).collect();
        let failure = OnceLock::new();
        sys::team::each_task(rayon::current_num_threads(), pieces.len(), &|_, index| {
            let mut piece = pieces[index].lock().unwrap_or_else(PoisonError::into_inner);
            if let Err(cause) = self.read(&mut piece, offset + (index * PIECE) as u64) {
                failure.get_or_init(|| cause);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    pub(super) fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let written =
            self.file.write_all_at(bytes, offset).and_then(|()| self.bound_dirty_pages(bytes.len() as u64));
        written.map_err(|cause| self.scratch_fault(cause))
    }

    /// A container's limit counts pages that are not on the disk yet, so they get a quarter of what is free.
    fn bound_dirty_pages(&self, written: u64) -> io::Result<()> {
        let before = self.unsynced.fetch_add(written, Relaxed);
        let unsynced = before + written;
        if before / WRITTEN_BETWEEN_LOOKS == unsynced / WRITTEN_BETWEEN_LOOKS {
            return Ok(());
        }
        let dirty = unsynced.min(self.len.load(Relaxed));
        if system::available().is_some_and(|free| dirty <= free.get() / 4) {
            return Ok(());
        }
        self.unsynced.store(0, Relaxed);
        self.file.sync_data()
    }

    fn scratch_fault(&self, cause: io::Error) -> Error {
        let message =
            format!("offloading failed: {cause}; make room there, or set plan.offload_dir to another disk");
        Error::io(&self.path)(io::Error::new(cause.kind(), message))
    }
}

/// `folder`, or what it would be made in.
fn nearest_existing(folder: &Path) -> &Path {
    folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."))
}

/// Refuses a folder that offloading could not use, or that would save no memory.
pub(crate) fn check_folder(folder: &Path) -> Result<()> {
    let existing = nearest_existing(folder);
    if !existing.is_dir() {
        return Err(Error::in_file(existing, "this is a file, but plan.offload_dir needs a folder"));
    }
    match sys::folder::memory_file_system(existing) {
        Some(kind) => Err(Error::in_file(
            folder,
            format!(
                "this folder is on a {kind}, which is memory; set plan.offload_dir to a folder on a disk"
            ),
        )),
        None => Ok(()),
    }
}

/// Fails unless `folder`'s disk has room for `bytes`. `who_needs` them and the `remedies` go in the message.
pub(crate) fn check_room(folder: &Path, bytes: Bytes, who_needs: &str, remedies: &str) -> Result<()> {
    let free = sys::folder::free_space(nearest_existing(folder)).map(Bytes::new);
    let Some(free) = free.filter(|&free| free < bytes) else { return Ok(()) };
    let cause = format!(
        "the disk is too full: it has {free} of space free, and {who_needs} {bytes}; free some, {remedies}"
    );
    Err(Error::io(folder)(io::Error::new(ErrorKind::StorageFull, cause)))
}
