//! The tensors of a safetensors or PyTorch file, read by offset into arrays on any device.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Tensor};
use half::{bf16, f16};
use safetensors::Dtype;

use super::entry::Entry;
use super::pth;
use super::tensor_file::TensorFile;
use crate::checkpoint::Digest;
use crate::ops::transfer::{OffloadFile, Place};
use crate::params::{Form, PIECE, Placed, rows_and_width};
use crate::{Error, Result};

/// The list of the tensors in a safetensors or PyTorch file.
#[derive(Debug)]
pub struct StoredTensors {
    path: PathBuf,
    files: Vec<Arc<OffloadFile>>,
    /// In place of files, each as a shard of its own.
    held: Vec<Tensor>,
    /// Sorted by name.
    tensors: Vec<Entry>,
}

/// The files that an index of sharded weights names. They lie beside it.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let file = File::open(index).map_err(|cause| Error::in_file(index, cause))?;
    let Index { weight_map } = serde_json::from_reader(std::io::BufReader::new(file))
        .map_err(|cause| Error::in_file(index, cause))?;
    match weight_map.values().find(|name| name.contains(['/', '\\'])) {
        Some(name) => {
            Err(Error::in_file(index, format!("the shard `{name}` is not in the index's own folder")))
        }
        None => Ok(weight_map.into_values().collect()),
    }
}

impl StoredTensors {
    /// One file, or an index of shards.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.to_string_lossy().ends_with(".index.json") {
            return Self::open_file(path);
        }
        let mut all = Self { path: path.into(), files: Vec::new(), held: Vec::new(), tensors: Vec::new() };
        for (shard, name) in shard_names(path)?.iter().enumerate() {
            let Self { files, tensors, .. } = Self::open_file(&path.with_file_name(name))?;
            all.files.extend(files);
            all.tensors.extend(tensors.into_iter().map(|stored| Entry { shard, ..stored }));
        }
        all.tensors.sort_by(|a, b| a.name.cmp(&b.name));
        match all.tensors.windows(2).find(|pair| pair[0].name == pair[1].name) {
            Some(pair) => Err(all.fault(format!("two shards hold `{}`", pair[0].name))),
            None => Ok(all),
        }
    }

    /// The format is told by the content.
    fn open_file(path: &Path) -> Result<Self> {
        if !path.metadata().map_err(|cause| Error::in_file(path, cause))?.is_file() {
            return Err(Error::in_file(path, "expected a file of weights, found a folder or a device"));
        }
        let file = File::open(path).map_err(|cause| Error::in_file(path, cause))?;
        let mut tensors = match pth::read(&file) {
            Some(read) => read.map_err(|cause| Error::in_file(path, cause))?,
            None => TensorFile::open(path)?.entries().to_vec(),
        };
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        let files = vec![Arc::new(OffloadFile::of_weights(file, path)?)];
        Ok(Self { path: path.into(), files, held: Vec::new(), tensors })
    }

    /// Tensors that the program holds. They read as f32 if they are floats, and else as i64.
    pub(super) fn in_memory(named: &[(String, Tensor)]) -> Self {
        let entry = |(shard, (name, tensor)): (usize, &(String, Tensor))| Entry {
            name: name.clone(),
            dtype: if tensor.dtype().is_float() { Dtype::F32 } else { Dtype::I64 },
            shape: tensor.dims().to_vec(),
            shard,
            start: 0,
            strides: None,
        };
        let mut tensors: Vec<Entry> = named.iter().enumerate().map(entry).collect();
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        let held = named.iter().map(|(_, tensor)| tensor.detach()).collect();
        Self { path: "the VarMap".into(), files: Vec::new(), held, tensors }
    }

    pub(crate) fn is_file(&self) -> bool {
        !self.files.is_empty()
    }

    /// Of the file, or of the index.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Sorted by name.
    pub fn all(&self) -> &[Entry] {
        &self.tensors
    }

    /// The one with exactly this name.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        let found = self.tensors.binary_search_by(|stored| stored.name.as_str().cmp(name));
        found.ok().map(|index| &self.tensors[index])
    }

    pub(crate) fn fault(&self, cause: impl std::fmt::Display) -> Error {
        Error::in_file(&self.path, cause)
    }

    /// The tensor called `name`, if it has these `dims` as it is held.
    fn matching(&self, name: &str, dims: &[usize], is_quantised: bool) -> Result<&Entry> {
        let stored = self.get(name).ok_or_else(|| self.fault(format!("`{name}` {dims:?} is missing")))?;
        if is_quantised != (stored.dtype == Dtype::U8) {
            let [then, now] = if is_quantised { ["f32", "int8"] } else { ["int8", "f32"] };
            return Err(self.fault(format!("this state was saved in {then}, and cannot be resumed in {now}")));
        }
        if stored.shape != dims {
            return Err(self.fault(format!("`{name}` is {:?} here, but {dims:?} in the model", stored.shape)));
        }
        Ok(stored)
    }

    /// Fills `placed` with the rows from `first` on of the tensor called `name`, which has these `dims`.
    pub(crate) fn load_rows(&self, name: &str, dims: &[usize], first: usize, placed: &Placed) -> Result<()> {
        let stored = self.matching(name, dims, false)?;
        let start = first * rows_and_width(dims)[1];
        placed.pieces().try_for_each(|piece| {
            placed.set_values(piece.start, &self.values(stored, start + piece.start, piece.len())?)
        })
    }

    /// Fills `placed` with the tensor called `name`, which holds its blocks if it is quantised.
    pub(crate) fn load(&self, name: &str, placed: &Placed) -> Result<()> {
        let dims = placed.form().held_dims(placed.dims());
        let is_quantised = placed.form().code().is_some();
        let stored = self.matching(name, &dims, is_quantised)?;
        if !is_quantised {
            return self.fill(stored, placed, None);
        }
        let [_, width] = rows_and_width(placed.dims());
        placed.pieces().try_for_each(|piece| {
            let bytes = self.bytes(stored, piece.start / width * dims[1], piece.len() / width * dims[1])?;
            placed.set_bytes(piece.start, &bytes)
        })
    }

    pub(super) fn check_is_float(&self, stored: &Entry) -> Result<()> {
        self.widen(stored, &[]).map(drop)
    }

    /// The type of `stored`, if its bytes can be used as they are.
    pub(super) fn plain_type(stored: &Entry) -> Option<DType> {
        let dtype = match stored.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            _ => return None,
        };
        (stored.strides.is_none() && cfg!(target_endian = "little")).then_some(dtype)
    }

    /// Lets `placed` be read from here as it is needed, in `form`, which is that of `stored`.
    pub(super) fn attach(&self, stored: &Entry, placed: &Placed, form: Form) {
        placed.attach(self.files[stored.shard].clone(), stored.start, form);
    }

    /// `placed` has the shape of `stored`. What is read is added to `digest`.
    pub(crate) fn fill(
        &self,
        stored: &Entry,
        placed: &Placed,
        mut digest: Option<&mut Digest>,
    ) -> Result<()> {
        let stays_here = placed.place() == Place::File;
        if stays_here && digest.is_none() {
            return Ok(());
        }
        if Self::plain_type(stored).map(Form::Float) == Some(placed.form())
            && self.held.get(stored.shard).is_none()
            && placed.read_whole(self.files[stored.shard].clone(), stored.start)?
        {
            let Some(digest) = digest else { return Ok(()) };
            return placed.pieces().try_for_each(|piece| placed.bytes(piece).map(|bytes| digest.add(&bytes)));
        }
        placed.pieces().try_for_each(|piece| {
            let Some(dtype) = Self::plain_type(stored) else {
                let values = self.values(stored, piece.start, piece.len())?;
                if let Some(digest) = &mut digest {
                    digest.add_values(&values);
                }
                return placed.set_values(piece.start, &values);
            };
            let size = dtype.size_in_bytes();
            let bytes = self.bytes(stored, piece.start * size, piece.len() * size)?;
            if let Some(digest) = &mut digest {
                digest.add(&bytes);
            }
            match placed.form() {
                _ if stays_here => Ok(()),
                form if form == Form::Float(dtype) => placed.set_bytes(piece.start, &bytes),
                _ => placed.set_values(piece.start, &self.widen(stored, &bytes)?),
            }
        })
    }

    /// Whether two tensors have the same shape and values. They are read only as far as they agree.
    pub(super) fn are_equal(&self, a: &Entry, b: &Entry) -> Result<bool> {
        if a.shape != b.shape {
            return Ok(false);
        }
        if (a.shard, a.start, a.dtype, &a.strides) == (b.shard, b.start, b.dtype, &b.strides) {
            return Ok(true);
        }
        let len = a.shape.iter().fold(1_usize, |len, &size| len.saturating_mul(size));
        for first in (0..len).step_by(PIECE) {
            let count = PIECE.min(len - first);
            if self.values(a, first, count)? != self.values(b, first, count)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `count` elements in row-major order, from the one with the index `first`.
    pub(crate) fn values(&self, stored: &Entry, first: usize, count: usize) -> Result<Vec<f32>> {
        let Some(strides) = &stored.strides else { return self.read(stored, first, count) };
        let mut places: Vec<(usize, usize)> =
            (0..count).map(|slot| (place(first + slot, &stored.shape, strides), slot)).collect();
        places.sort_unstable();
        // A transposed matrix has these all over its storage, so that too is read a piece at a time.
        let mut values = vec![0.0; count];
        for near in places.chunk_by(|a, b| a.0 / PIECE == b.0 / PIECE) {
            let low = near[0].0;
            let span = self.read(stored, low, near[near.len() - 1].0 - low + 1)?;
            near.iter().for_each(|&(place, slot)| values[slot] = span[place - low]);
        }
        Ok(values)
    }

    /// A batch norm's count of batches. Nothing is computed from it, so an absent or odd one reads as zero.
    pub(crate) fn count(&self, stored: Option<&Entry>) -> Result<i64> {
        let mut bytes = [0; 8];
        if let Some(stored) = stored.filter(|stored| stored.dtype == Dtype::I64 && !stored.shape.contains(&0))
        {
            bytes.copy_from_slice(&self.bytes(stored, 0, 8)?);
        }
        Ok(i64::from_le_bytes(bytes))
    }

    /// `count` elements in the order of the storage.
    fn read(&self, stored: &Entry, first: usize, count: usize) -> Result<Vec<f32>> {
        let size = stored.dtype.bitsize() / 8;
        self.widen(stored, &self.bytes(stored, first * size, count * size)?)
    }

    /// `len` of a tensor's bytes, from the one at `start`.
    fn bytes(&self, stored: &Entry, start: usize, len: usize) -> Result<Vec<u8>> {
        if let Some(tensor) = self.held.get(stored.shard) {
            let size = stored.dtype.bitsize() / 8;
            // A copy, since Candle would bring a view's whole storage from a GPU.
            let part = tensor.flatten_all()?.narrow(0, start / size, len / size)?.force_contiguous()?;
            return Ok(match stored.dtype {
                Dtype::F32 => {
                    part.to_dtype(DType::F32)?.to_vec1()?.into_iter().flat_map(f32::to_le_bytes).collect()
                }
                _ => part.to_dtype(DType::I64)?.to_vec1()?.into_iter().flat_map(i64::to_le_bytes).collect(),
            });
        }
        let mut bytes = vec![0; len];
        self.files[stored.shard].read(&mut bytes, stored.start + start as u64).map(|()| bytes)
    }

    fn widen(&self, stored: &Entry, bytes: &[u8]) -> Result<Vec<f32>> {
        fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Result<Vec<f32>> {
            Ok(bytes.as_chunks().0.iter().copied().map(value).collect())
        }
        match stored.dtype {
            Dtype::F32 => each(bytes, f32::from_le_bytes),
            Dtype::F64 => each(bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            Dtype::F16 => each(bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::BF16 => each(bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F8_E5M2 => each(bytes, |[byte]| f16::from_le_bytes([0, byte]).to_f32()),
            Dtype::F8_E4M3 => each(bytes, |[byte]| e4m3(byte)),
            other => Err(self
                .fault(format!("`{}` is {other}, not F32, F16, BF16, F64, F8_E4M3 or F8_E5M2", stored.name))),
        }
    }
}

/// Where the element with a row-major `index` lies in a strided tensor.
fn place(mut index: usize, shape: &[usize], strides: &[usize]) -> usize {
    let mut place = 0;
    for (size, stride) in shape.iter().zip(strides).rev() {
        place += index % size * stride;
        index /= size;
    }
    place
}

/// Its bits are those of an f16 with an exponent 8 lower, but it has no infinity and only one NaN a sign.
fn e4m3(byte: u8) -> f32 {
    let [sign, rest] = [byte & 0x80, byte & 0x7f].map(u16::from);
    if rest == 0x7f { f32::NAN } else { 256.0 * f16::from_bits(sign << 8 | rest << 7).to_f32() }
}
