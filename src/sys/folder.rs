//! Folders: locking, syncing, renaming, and the room on their disk.

use std::fs::File;
use std::io::{Error, ErrorKind, Result};
use std::path::Path;
use std::time::Duration;

/// Windows' `ERROR_ACCESS_DENIED`, which is also its answer when a file inside a folder is open.
const ACCESS_DENIED: i32 = 5;
/// Windows' `ERROR_SHARING_VIOLATION`.
const SHARING_VIOLATION: i32 = 32;

/// Keeps other processes from claiming a folder. It ends with the process, however that ends.
pub struct Lock(Option<File>);

impl Lock {
    /// `None` if another process has the folder.
    #[cfg(unix)]
    pub fn try_take(folder: &Path) -> Result<Option<Self>> {
        let file = File::open(folder)?;
        // Any other error comes from a file system with no locks, which is no reason not to train.
        let busy = matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock));
        Ok((!busy).then_some(Self(Some(file))))
    }

    /// `None` if another process has the folder.
    ///
    /// Windows locks no folder, so the lock is a file in it that is not shared and goes when it is closed.
    #[cfg(windows)]
    pub fn try_take(folder: &Path) -> Result<Option<Self>> {
        use std::os::windows::fs::OpenOptionsExt;
        use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;

        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        options.share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
        match options.open(folder.join(".ckpt-train.lock")) {
            Ok(file) => Ok(Some(Self(Some(file)))),
            Err(cause) if cause.raw_os_error() == Some(SHARING_VIOLATION) => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    /// Lets the folder be removed. Only on Windows does that take giving the lock up.
    pub fn allow_removal(&mut self) {
        if cfg!(windows) {
            self.0 = None;
        }
    }
}

/// Makes a folder's entries durable, where that can be asked for.
pub fn sync(folder: &Path) -> Result<()> {
    if cfg!(windows) {
        // A folder does not open as a file there, and NTFS keeps a journal of its entries.
        return Ok(());
    }
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some network and FUSE file systems cannot, and do not need to.
        Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        other => other,
    }
}

/// Whether Windows may have refused because a file is open. No other system does.
pub(crate) fn is_in_use(cause: &Error) -> bool {
    cfg!(windows) && matches!(cause.raw_os_error(), Some(ACCESS_DENIED | SHARING_VIOLATION))
}

/// Renames a file or a folder. On Windows it waits two seconds for a virus scanner to close a new file.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    for _ in 0..20 {
        match std::fs::rename(from, to) {
            Err(cause) if is_in_use(&cause) => std::thread::sleep(Duration::from_millis(100)),
            other => return other,
        }
    }
    std::fs::rename(from, to)
}

/// Removes a symbolic link to a folder, and not the folder.
pub(crate) fn remove_link(link: &Path) -> Result<()> {
    if cfg!(windows) { std::fs::remove_dir(link) } else { std::fs::remove_file(link) }
}

/// The bytes that this user can still write there. `None` where the file system does not say.
pub(crate) fn free_space(folder: &Path) -> Option<u64> {
    let disk = fs4::statvfs(folder).ok()?;
    (disk.total_space() > 0).then(|| disk.available_space())
}

/// The kind of `folder`'s file system, if that keeps its files in memory. Only Linux is asked.
pub fn memory_file_system(folder: &Path) -> Option<&'static str> {
    #[cfg(target_os = "linux")]
    {
        const RAMFS_MAGIC: u32 = 0x8584_58f6;
        let path = std::ffi::CString::new(folder.as_os_str().as_encoded_bytes()).ok()?;
        let mut about = std::mem::MaybeUninit::<libc::statfs>::uninit();
        // SAFETY: the path ends in a zero, and a call that succeeds fills `about`.
        let about =
            unsafe { (libc::statfs(path.as_ptr(), about.as_mut_ptr()) == 0).then(|| about.assume_init()) }?;
        match about.f_type as u32 {
            magic if magic == libc::TMPFS_MAGIC as u32 => Some("tmpfs"),
            RAMFS_MAGIC => Some("ramfs"),
            _ => None,
        }
    }
    #[cfg(not(target_os = "linux"))]
    {
        let _ = folder;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_one_lock_at_a_time_and_keeps_no_trace_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let first = Lock::try_take(folder.path()).unwrap();
        assert!(first.is_some());
        assert!(Lock::try_take(folder.path()).unwrap().is_none());
        first.unwrap().allow_removal();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn only_a_folder_that_exists_has_free_space() {
        let folder = tempfile::tempdir().unwrap();
        assert!(free_space(folder.path()) > Some(0));
        #[cfg(unix)]
        assert_eq!(free_space(&folder.path().join("absent")), None);
    }
}
