//! As much of the zip format as `torch.save` writes: members that are stored as they are.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use super::Digest;
use crate::sys::file::FileExt;

/// Of the list of members: about 50,000 tensors.
const MAX_DIRECTORY_BYTES: u64 = 4 << 20;
/// The end records, and the longest comment that can follow them.
const TAIL_BYTES: u64 = 66 << 10;
/// A field with this value has its real one in a 64-bit record.
const WIDE: u64 = 0xffff_ffff;

struct Member {
    header: u64,
    bytes: u64,
    crc: u32,
    compressed: bool,
}

pub(super) struct Archive<'a> {
    file: &'a File,
    size: u64,
    members: HashMap<String, Member>,
}

/// The little-endian number of `width` bytes at `at`.
fn number(bytes: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(bytes.get(at..at + width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

impl<'a> Archive<'a> {
    pub(super) fn open(file: &'a File) -> Result<Self, String> {
        let size = file.metadata().map_err(|cause| cause.to_string())?.len();
        let mut archive = Self { file, size, members: HashMap::new() };
        archive.list().ok_or("truncated or damaged: the zip archive's list of members cannot be read")?;
        Ok(archive)
    }

    pub(super) fn read(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let length = range.end.checked_sub(range.start).filter(|_| range.end <= self.size)?;
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, range.start).ok().map(|()| bytes)
    }

    fn list(&mut self) -> Option<()> {
        let tail = self.read(self.size.saturating_sub(TAIL_BYTES)..self.size)?;
        let last = |signature: &[u8]| tail.windows(4).rposition(|bytes| bytes == signature);
        let end = last(b"PK\x05\x06")?;
        let mut length = number(&tail, end + 12, 4)?;
        let mut start = number(&tail, end + 16, 4)?;
        if start == WIDE {
            let end = last(b"PK\x06\x06")?;
            length = number(&tail, end + 40, 8)?;
            start = number(&tail, end + 48, 8)?;
        }
        let directory =
            self.read(start..start.checked_add(length).filter(|_| length <= MAX_DIRECTORY_BYTES)?)?;
        let mut rest = &directory[..];
        while !rest.is_empty() {
            let field = |at, width| number(rest, at, width).filter(|_| rest.starts_with(b"PK\x01\x02"));
            let name_end = 46 + field(28, 2)? as usize;
            let extra_end = name_end + field(30, 2)? as usize;
            let mut sizes = [field(24, 4)?, field(20, 4)?, field(42, 4)?];
            widen(&mut sizes, rest.get(name_end..extra_end)?)?;
            let [bytes, _, header] = sizes;
            let compressed = field(10, 2)? != 0;
            let member = Member { header, bytes, crc: field(16, 4)? as u32, compressed };
            self.members.insert(String::from_utf8_lossy(rest.get(46..name_end)?).into(), member);
            rest = rest.get(extra_end + field(32, 2)? as usize..)?;
        }
        Some(())
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.members.keys().map(String::as_str)
    }

    /// Where a member lies in the file, once its checksum has been checked.
    pub(super) fn locate(&self, name: &str) -> Result<Range<u64>, String> {
        let damaged = |cause: &str| format!("damaged: `{name}` {cause}");
        let member = self.members.get(name).ok_or_else(|| damaged("is missing"))?;
        if member.compressed {
            return Err("the archive is compressed; load it in PyTorch and save it again".into());
        }
        let range = || {
            let header = self.read(member.header..member.header.checked_add(30)?)?;
            let start = member.header + 30 + number(&header, 26, 2)? + number(&header, 28, 2)?;
            Some(start..start.checked_add(member.bytes).filter(|&end| end <= self.size)?)
        };
        let range = range().ok_or_else(|| damaged("lies outside the file"))?;
        let mut file = self.file;
        let digest =
            file.seek(SeekFrom::Start(range.start)).and_then(|_| Digest::of(file.take(member.bytes)));
        // PyTorch can be told to skip checksums, and then writes zero.
        if digest.map_err(|cause| cause.to_string())?.crc != member.crc && member.crc != 0 {
            return Err(damaged("does not match its checksum"));
        }
        Ok(range)
    }
}

/// Replaces each [`WIDE`] field by its value in the 64-bit record among `extra`.
fn widen(fields: &mut [u64; 3], mut extra: &[u8]) -> Option<()> {
    for (index, field) in fields.iter_mut().filter(|field| **field == WIDE).enumerate() {
        while number(extra, 0, 2)? != 1 {
            extra = extra.get(4 + number(extra, 2, 2)? as usize..)?;
        }
        *field = number(extra, 4 + 8 * index, 8)?;
    }
    Some(())
}
