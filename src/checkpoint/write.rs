//! Writes safetensors files straight from a device's arrays.

use std::io::Write;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::folder::write_synced;
use crate::autograd::{Role, Store};
use crate::ops::Array;
use crate::{Error, Result, sys};

/// What is saved under one name.
pub(crate) enum Content<'a> {
    Floats(&'a Array),
    Count(i64),
}

/// A model's weights and buffers. Counters come first, so that every tensor is aligned to its type.
pub(crate) fn contents(store: &Store) -> Vec<(String, Content<'_>)> {
    let content = |parameter, role| match role {
        Role::Counter => Content::Count(store.counter(parameter).get()),
        _ => Content::Floats(store.array(parameter)),
    };
    let all = store.parameters.iter().filter(|entry| entry.1.role.is_weight());
    let mut all: Vec<_> =
        all.map(|(parameter, declared)| (declared.name.clone(), content(parameter, declared.role))).collect();
    all.sort_by_key(|entry| matches!(entry.1, Content::Floats(_)));
    all
}

/// `path` is what errors call `out`.
pub(crate) fn write_tensors(out: &mut dyn Write, path: &Path, tensors: &[(String, Content)]) -> Result<()> {
    let mut end = 0;
    let infos = tensors.iter().map(|(name, content)| {
        let (dtype, shape, bytes) = match content {
            Content::Floats(array) => (Dtype::F32, array.dims().to_vec(), array.bytes()),
            Content::Count(_) => (Dtype::I64, Vec::new(), 8),
        };
        end += bytes;
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (end - bytes, end) })
    });
    let metadata = Metadata::new(Some([("format".into(), "pt".into())].into()), infos.collect());
    let metadata = metadata.map_err(|cause| Error::Model(cause.to_string()))?;
    let mut header = serde_json::to_vec(&metadata).map_err(|cause| Error::Model(cause.to_string()))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut write = |bytes: &[u8]| out.write_all(bytes).map_err(Error::io(path));
    write(&(header.len() as u64).to_le_bytes())?;
    write(&header)?;
    tensors.iter().try_for_each(|(_, content)| match content {
        Content::Count(count) => write(&count.to_le_bytes()),
        Content::Floats(array) => array.pieces(Store::PIECE).try_for_each(|piece| {
            let values: Vec<[u8; 4]> = piece?.1.read::<f32>()?.into_iter().map(f32::to_le_bytes).collect();
            write(values.as_flattened())
        }),
    })
}

/// A file of weights alone, which appears whole or not at all.
pub(crate) fn save_weights(store: &Store, path: &Path) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let done = write_synced(&partial, |out| write_tensors(out, path, &contents(store)))
        .and_then(|_| sys::folder::rename(&partial, path).map_err(Error::io(path)));
    if done.is_err() {
        // The first failure is the one to report.
        let _ = std::fs::remove_file(&partial);
    }
    done
}
