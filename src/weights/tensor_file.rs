//! A safetensors file that is read a piece at a time.
//!
//! Mapping the file would count every page that is touched as resident, so only the header is
//! held and the data is read by offset.

use std::fs::File;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;

use super::entry::Entry;
use crate::sys::file::FileExt;
use crate::{Error, Result};

/// Room for about 30,000 tensors; the largest published models have a few thousand in a file.
pub const MAX_HEADER_BYTES: u64 = 4 << 20;

/// An open file whose header is sound and accounts for exactly the bytes that follow it.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: File,
    /// Sorted by name.
    entries: Vec<Entry>,
}

impl TensorFile {
    /// Reads and checks the header.
    pub fn open(path: &Path) -> Result<Self> {
        let fault = |cause: String| Error::in_file(path, cause);
        let about = path.metadata().map_err(|cause| Error::in_file(path, cause))?;
        if !about.is_file() {
            return Err(fault("expected a safetensors file, found a folder or a device".into()));
        }
        let file = File::open(path).map_err(|cause| Error::in_file(path, cause))?;
        let size = about.len();
        if size < 10 {
            return Err(fault(format!("{size} bytes are too few for a safetensors file")));
        }

        let mut start = [0; 9];
        file.read_exact_at(&mut start, 0).map_err(Error::io(path))?;
        let [length @ .., brace] = start;
        let length = u64::from_le_bytes(length);
        if brace != b'{' {
            return Err(fault(format!("this is not a safetensors file{}", look_alike(&start))));
        }
        if length > MAX_HEADER_BYTES {
            return Err(fault(format!("the header claims {length} bytes; the limit is {MAX_HEADER_BYTES}")));
        }
        let data_start = 8 + length;
        if data_start > size {
            return Err(fault(format!("truncated: the header claims {length} bytes, the file has {size}")));
        }

        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8).map_err(Error::io(path))?;
        // Deserialising checks each range against its shape, and that the ranges leave no gap.
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|cause| fault(format!("the safetensors header is damaged: {cause}")))?;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        if expected != size {
            let state = if size < expected { "truncated" } else { "damaged" };
            return Err(fault(format!(
                "{state}: the header describes {expected} bytes, the file has {size}"
            )));
        }

        let entry = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
            let start = data_start + info.data_offsets.0 as u64;
            Entry { name, dtype: info.dtype, shape: info.shape.clone(), shard: 0, start, strides: None }
        };
        let mut entries: Vec<Entry> = metadata.tensors().into_iter().map(entry).collect();
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { path: path.to_owned(), file, entries })
    }

    /// Sorted by name.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The one with this name.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        let found = self.entries.binary_search_by(|entry| entry.name.as_str().cmp(name));
        found.ok().map(|index| &self.entries[index])
    }

    /// Fills `buffer` with the tensor's little-endian bytes from `byte_offset` on.
    pub fn read(&self, entry: &Entry, byte_offset: u64, buffer: &mut [u8]) -> Result<()> {
        let length =
            entry.shape.iter().map(|&size| size as u64).product::<u64>() * entry.dtype.bitsize() as u64 / 8;
        if byte_offset.saturating_add(buffer.len() as u64) > length {
            let cause = format!("`{}` has no {} bytes at offset {byte_offset}", entry.name, buffer.len());
            return Err(Error::in_file(&self.path, cause));
        }
        self.file.read_exact_at(buffer, entry.start + byte_offset).map_err(Error::io(&self.path))
    }
}

/// A hint for the files that are most often given in a safetensors file's place.
fn look_alike(start: &[u8]) -> &'static str {
    match start {
        [b'P', b'K', 3, 4, ..] => ": it is a zip archive, as PyTorch's and NumPy's own formats are",
        [0x1f, 0x8b, ..] => ": it is gzipped; unpack it first",
        _ if start.starts_with(b"version h") => ": it is a Git LFS pointer; run `git lfs pull`",
        [b'G', b'G', b'U', b'F', ..] => ": it is GGUF; use the model that it was converted from",
        [0x89, b'H', b'D', b'F', ..] => ": it is HDF5, as Keras and TensorFlow write it",
        [0x93, b'N', b'U', b'M', ..] => ": it is a NumPy array",
        [0x80, 2..=5, ..] => ": it is a Python pickle",
        [0x08, _, 0x12, ..] => ": it seems to be ONNX",
        [b'<', ..] => ": it seems to be a web page, as a failed download leaves",
        [b'{', ..] => ": it seems to be JSON",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use safetensors::Dtype;

    use super::*;

    const HEADER: &str = r#"{"b":{"dtype":"U8","shape":[2,2],"data_offsets":[0,4]},"__metadata__":{"k":"v"},
        "a":{"dtype":"I16","shape":[3],"data_offsets":[4,10]}}"#;

    fn file_of(header: &str) -> Vec<u8> {
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]].concat()
    }

    fn open(bytes: &[u8]) -> Result<TensorFile> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        TensorFile::open(file.path())
    }

    #[test]
    fn a_tensor_is_read_by_offset_and_never_past_its_end() {
        let file = open(&file_of(HEADER)).unwrap();
        let (a, b) = (file.entry("a").unwrap(), file.entry("b").unwrap());
        assert_eq!((a.dtype, a.shape.as_slice(), file.entries().len()), (Dtype::I16, &[3][..], 2));
        let mut buffer = [0; 3];
        file.read(a, 2, &mut buffer).unwrap();
        assert_eq!(buffer, [6, 7, 8]);
        assert!(file.read(b, 2, &mut buffer).is_err());
        assert!(file.read(b, u64::MAX, &mut buffer).is_err());
    }

    #[test]
    fn each_kind_of_damage_is_named() {
        let whole = file_of(HEADER);
        let cases = [
            (whole[..whole.len() - 1].to_vec(), "truncated"),
            (whole[..20].to_vec(), "truncated"),
            ([&whole[..], &[0]].concat(), "damaged"),
            ([&[0xff; 8], &whole[8..]].concat(), "the limit is"),
            (file_of(&HEADER.replace("[2,2]", "[4294967296,4294967296]")), "overflow"),
            (file_of(&HEADER.replace("[4,10]", "[2,8]")), "`a`"),
            (b"version https://git-lfs".to_vec(), "git lfs pull"),
            (vec![], "too few"),
        ];
        for (bytes, cause) in cases {
            let message = open(&bytes).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_file_is_refused_or_wholly_readable(
            edits in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 1..3),
        ) {
            let mut bytes = file_of(HEADER);
            for (place, byte) in edits {
                *place.get_mut(&mut bytes) = byte;
            }
            match open(&bytes) {
                Ok(file) => for entry in file.entries() {
                    let size = entry.shape.iter().product::<usize>() * entry.dtype.bitsize() / 8;
                    prop_assert!(size <= 10 && file.read(entry, 0, &mut vec![0; size]).is_ok());
                },
                Err(error) => prop_assert!(matches!(error, Error::Input(_)), "{error}"),
            }
        }
    }
}
