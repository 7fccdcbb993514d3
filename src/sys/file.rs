//! Files: reads and writes by offset.

use std::fs::File;
use std::io::{Error, ErrorKind, Result};

/// Reads and writes by offset, from any thread.
///
/// On Windows they move the file's cursor, so seek before any later [`std::io::Read`] or
/// [`std::io::Write`] on the same file.
pub trait FileExt {
    /// Gives the number of bytes read, which is zero at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize>;

    /// Gives the number of bytes written.
    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<usize>;

    /// Fills `buffer`, or fails.
    fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        while !buffer.is_empty() {
            match self.read_at(buffer, offset) {
                Ok(0) => return Err(Error::new(ErrorKind::UnexpectedEof, "the file ends too soon")),
                Ok(count) => {
                    buffer = &mut buffer[count..];
                    offset += count as u64;
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Writes all of `bytes`, or fails.
    fn write_all_at(&self, mut bytes: &[u8], mut offset: u64) -> Result<()> {
        while !bytes.is_empty() {
            match self.write_at(bytes, offset) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(count) => {
                    bytes = &bytes[count..];
                    offset += count as u64;
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}

#[cfg(unix)]
impl FileExt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let count = std::os::unix::fs::FileExt::read_at(self, buffer, offset)?;
        move_cursor_as_windows_does(self, offset + count as u64)?;
        Ok(count)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<usize> {
        let count = std::os::unix::fs::FileExt::write_at(self, bytes, offset)?;
        move_cursor_as_windows_does(self, offset + count as u64)?;
        Ok(count)
    }
}

/// Only in the fallback, so that its tests catch code that counts on the cursor staying.
#[cfg(unix)]
fn move_cursor_as_windows_does(mut file: &File, offset: u64) -> Result<()> {
    if super::switch::falls_back() {
        std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(offset))?;
    }
    Ok(())
}

#[cfg(windows)]
impl FileExt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        std::os::windows::fs::FileExt::seek_read(self, buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<usize> {
        std::os::windows::fs::FileExt::seek_write(self, bytes, offset)
    }
}

/// Lengthens a file from `start` to `end` with zeros. Where it can, the disk sets the room aside at once.
pub(crate) fn extend(file: &File, start: u64, end: u64) -> Result<()> {
    #[cfg(target_os = "linux")]
    if let [Ok(offset), Ok(len)] = [start, end - start].map(libc::off_t::try_from) {
        // SAFETY: the descriptor is open.
        if unsafe { libc::fallocate(std::os::fd::AsRawFd::as_raw_fd(file), 0, offset, len) } == 0 {
            return Ok(());
        }
        let cause = Error::last_os_error();
        if !matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::Interrupted) {
            return Err(cause);
        }
    }
    file.set_len(end.max(start))
}

/// Whether the system is known to have the byte at `offset` in memory, so that reading it would wait for no disk.
pub(crate) fn is_cached(file: &File, offset: u64) -> bool {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if let Ok(offset) = libc::off_t::try_from(offset)
        && !super::switch::falls_back()
    {
        let mut byte = 0u8;
        let into = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
        // SAFETY: the descriptor is open, and the one buffer is this byte.
        return unsafe { libc::preadv2(descriptor, &into, 1, offset, libc::RWF_NOWAIT) } == 1;
    }
    let _ = (file, offset);
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_read_where_they_were_written_and_not_past_the_end() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"tail", 4).unwrap();
        file.write_all_at(b"head", 0).unwrap();
        let mut middle = [0; 4];
        file.read_exact_at(&mut middle, 2).unwrap();
        assert_eq!(&middle, b"adta");
        assert_eq!(file.read_at(&mut middle, 8).unwrap(), 0);
        assert_eq!(file.read_exact_at(&mut middle, 5).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
