//! Finds the tensors of a state dict that `torch.save` wrote. Nothing in the file is ever run.
//!
//! Candle parses the pickle. Its own tensor reader is not used: it checks no checksum, panics on
//! damage, holds each tensor whole, and refuses the strides of a channels-last model.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use candle_core::pickle::{Object, OpCode, Stack};
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::entry::Entry;
use super::recognise::OPTIMIZER_STATE;
use crate::checkpoint::Digest;
use crate::sys::file::FileExt;

/// Of the list of members, which is held whole: about 50,000 tensors.
const MAX_DIRECTORY_BYTES: u64 = 4 << 20;
/// About 10,000 tensors.
const MAX_PICKLE_BYTES: u64 = 2 << 20;
/// Where training scripts put the weights, beside their optimizer and their epoch.
const WRAPPERS: [&str; 4] = ["state_dict", "model_state_dict", "model", "net"];
/// How many dicts deep a tensor is looked for.
const MAX_DEPTH: usize = 6;
const REMEDY: &str = "in PyTorch, write it with torch.save(model.state_dict(), path)";

/// `None` if the file is not PyTorch's.
pub(crate) fn read(file: &File) -> Option<Result<Vec<Entry>, String>> {
    let mut start = [0; 9];
    file.read_exact_at(&mut start, 0).ok()?;
    match start {
        [.., b'{'] => None,
        [b'P', b'K', 3, 4, ..] => Some(contents(file)),
        [0x80, 2, 0x8a, 10, ..] | [b'.', b'/', b'.', b'/', b'@', ..] => {
            Some(Err(format!("this is PyTorch's format from before version 1.6; {REMEDY}")))
        }
        _ => None,
    }
}

/// Fails once nothing is `left`.
struct Rationed<'a> {
    file: &'a File,
    left: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        let too_long = || io::Error::other(format!("it passes the limit of {MAX_DIRECTORY_BYTES} bytes"));
        self.left.set(self.left.get().checked_sub(count as u64).ok_or_else(too_long)?);
        Ok(count)
    }
}

impl Seek for Rationed<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

/// Where a member lies in the file, once its checksum has been checked.
fn locate(archive: &mut ZipArchive<Rationed>, name: &str) -> Result<Range<u64>, String> {
    let damaged = |cause: &dyn std::fmt::Display| format!("damaged: `{name}`: {cause}");
    let index = archive.index_for_name(name).ok_or_else(|| damaged(&"it is missing"))?;
    let mut member = archive.by_index_raw(index).map_err(|cause| damaged(&cause))?;
    if member.compression() != CompressionMethod::Stored {
        return Err("the archive is compressed; load it in PyTorch and save it again".into());
    }
    let Digest { bytes, crc } = Digest::of(&mut member).map_err(|cause| damaged(&cause))?;
    // PyTorch can be told to skip checksums, and then writes zero.
    let is_whole = bytes == member.size() && [crc, 0].contains(&member.crc32());
    let start = member.data_start().filter(|_| is_whole);
    start.map(|start| start..start + bytes).ok_or_else(|| damaged(&"it does not match its checksum"))
}

fn contents(file: &File) -> Result<Vec<Entry>, String> {
    let left = Cell::new(MAX_DIRECTORY_BYTES);
    let mut archive = ZipArchive::new(Rationed { file, left: &left }).map_err(|cause| {
        format!("truncated or damaged: the zip archive's list of members cannot be read: {cause}")
    })?;
    left.set(u64::MAX);
    let roots = archive.file_names().filter_map(|name| Some(name.ok()?.strip_suffix("data.pkl")?.to_owned()));
    let root = roots.min().ok_or("this zip archive is not PyTorch's: it has no data.pkl")?;
    let place = locate(&mut archive, &format!("{root}data.pkl"))?;
    if place.end - place.start > MAX_PICKLE_BYTES {
        return Err(format!("its data.pkl passes the limit of {MAX_PICKLE_BYTES} bytes; {REMEDY}"));
    }
    let mut pickle = vec![0; (place.end - place.start) as usize];
    file.read_exact_at(&mut pickle, place.start).map_err(|cause| cause.to_string())?;
    if let [0x80, protocol @ (4 | 5), ..] = pickle[..] {
        return Err(format!(
            "it uses pickle protocol {protocol}, and only PyTorch's default is read; {REMEDY}"
        ));
    }
    let Ok(Object::Dict(top)) = unpickle(&pickle) else {
        return Err(format!(
            "it holds no plain state dict, but perhaps a whole model or TorchScript; {REMEDY}"
        ));
    };
    let mut views = Vec::new();
    gather(&top, "", MAX_DEPTH, &mut views);
    let has_dict = |key: &&str| matches!(member(&top, key), Some(Object::Dict(_)));
    let mut wrappers = WRAPPERS.into_iter().filter(has_dict).map(|key| format!("{key}."));
    if let Some(wrapper) = wrappers.find(|wrapper| views.iter().any(|view| view.0.starts_with(wrapper))) {
        views.retain(|view| view.0.starts_with(&wrapper));
        for (name, _) in &mut views {
            name.drain(..wrapper.len());
        }
    }
    if views.is_empty() {
        let holds = if member(&top, "param_groups").is_some() { OPTIMIZER_STATE } else { "no tensors" };
        return Err(format!("its dict holds {holds}; {REMEDY}"));
    }

    let mut tensors = Vec::new();
    for (name, view) in views {
        let dtype =
            view.dtype().ok_or_else(|| format!("`{name}` is a {}, which is not read", view.storage))?;
        let bytes = locate(&mut archive, &format!("{root}data/{}", view.key))?;
        let size = dtype.bitsize() as u64 / 8;
        if view.end().is_none_or(|end| end as u64 > (bytes.end - bytes.start) / size) {
            return Err(format!("damaged: `{name}` reaches beyond its storage"));
        }
        let start = bytes.start + view.offset as u64 * size;
        let strides = (!view.is_row_major()).then_some(view.strides);
        tensors.push(Entry { name, dtype, shape: view.shape, shard: 0, start, strides });
    }
    Ok(tensors)
}

fn unpickle(mut bytes: &[u8]) -> candle_core::Result<Object> {
    const FILLS: [u8; 4] =
        [OpCode::SetItem as u8, OpCode::SetItems as u8, OpCode::Append as u8, OpCode::Appends as u8];
    let mut stack = Stack::empty();
    loop {
        let fills = bytes.first().is_some_and(|code| FILLS.contains(code));
        match stack.read(&mut bytes) {
            Ok(true) => return stack.finalize(),
            Ok(false) => {}
            // Candle fills only plain dicts and lists. A subclass, as hyperparameters often are, stays empty.
            Err(_) if fills => {}
            Err(cause) => return Err(cause),
        }
    }
}

fn member<'a>(dict: &'a [(Object, Object)], name: &str) -> Option<&'a Object> {
    dict.iter().find(|entry| matches!(&entry.0, Object::Unicode(key) if key == name)).map(|entry| &entry.1)
}

/// Adds the tensors of `dict` and of the dicts in it, each under its keys joined by dots.
fn gather<'a>(dict: &'a [(Object, Object)], prefix: &str, depth: usize, views: &mut Vec<(String, View<'a>)>) {
    for (key, value) in dict {
        let name = match key {
            Object::Unicode(key) => format!("{prefix}{key}"),
            Object::Int(key) => format!("{prefix}{key}"),
            _ => continue,
        };
        match value {
            Object::Dict(inner) if depth > 0 => gather(inner, &format!("{name}."), depth - 1, views),
            _ => views.extend(View::of(value).map(|view| (name, view))),
        }
    }
}

/// The arguments of `torch._utils._rebuild_tensor_v2`.
struct View<'a> {
    storage: &'a str,
    key: &'a str,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

fn whole(object: &Object) -> Option<usize> {
    match *object {
        Object::Int(value) => value.try_into().ok(),
        Object::Long(value) => value.try_into().ok(),
        _ => None,
    }
}

impl<'a> View<'a> {
    fn of(object: &'a Object) -> Option<Self> {
        use Object::{Class, PersistentLoad, Reduce, Tuple, Unicode};
        let Reduce { callable, args } = object else { return None };
        let (Class { class_name, .. }, Tuple(args)) = (&**callable, &**args) else { return None };
        match (class_name.as_str(), &args[..]) {
            ("_rebuild_parameter", [tensor, ..]) => Self::of(tensor),
            ("_rebuild_tensor_v2", [PersistentLoad(id), offset, Tuple(shape), Tuple(strides), ..]) => {
                let Tuple(id) = &**id else { return None };
                let [_, Class { class_name: storage, .. }, Unicode(key), ..] = &id[..] else { return None };
                let [shape, strides] =
                    [shape, strides].map(|all| all.iter().map(whole).collect::<Option<_>>());
                Some(Self { storage, key, offset: whole(offset)?, shape: shape?, strides: strides? })
            }
            _ => None,
        }
    }

    fn dtype(&self) -> Option<Dtype> {
        Some(match self.storage.strip_suffix("Storage")? {
            "Float" => Dtype::F32,
            "Double" => Dtype::F64,
            "Half" => Dtype::F16,
            "BFloat16" => Dtype::BF16,
            "Long" => Dtype::I64,
            "Int" => Dtype::I32,
            "Short" => Dtype::I16,
            "Char" => Dtype::I8,
            "ComplexFloat" => Dtype::C64,
            "Byte" => Dtype::U8,
            "Bool" => Dtype::BOOL,
            _ => return None,
        })
    }

    /// One past the last element of the storage that it uses.
    fn end(&self) -> Option<usize> {
        let first = self.offset.checked_add(1).filter(|_| self.shape.len() == self.strides.len())?;
        let mut axes = self.shape.iter().zip(&self.strides);
        axes.try_fold(first, |end, (size, &stride)| {
            end.checked_add(size.saturating_sub(1).checked_mul(stride)?)
        })
    }

    fn is_row_major(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let next = |wanted: usize, (&size, &stride)| {
            wanted.checked_mul(size).filter(|_| size == 1 || stride == wanted)
        };
        axes.try_fold(1, next).is_some()
    }
}
