//! Writes safetensors files straight from a device's arrays.

use std::io::Write;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::adapter::PREFIX;
use crate::checkpoint::folder::write_synced;
use crate::checkpoint::{ADAPTER_CONFIG, ADAPTER_MODEL};
use crate::params::{Declaration, HALVES, Parameter, Placed, Role, Store, TOKEN_ROWS, TokenRows, peft_name};
use crate::{Error, Result, sys};

/// A tensor that is read a piece at a time, wherever and however it is held.
pub struct Content<'a>(pub(crate) Held<'a>);

pub(crate) enum Held<'a> {
    /// In its own type, or as the bytes of its blocks.
    Stored(&'a Placed),
    /// In f32.
    Values(&'a Placed),
    /// `weight + scale * up down`, in f32.
    Merged {
        weight: &'a Placed,
        down: &'a Placed,
        up: &'a Placed,
        scale: f32,
    },
    /// `weight` in f32, with the rows of `values` in the places that `rows` gives them.
    Replaced {
        weight: &'a Placed,
        values: &'a Placed,
        rows: &'a TokenRows,
    },
    Count(i64),
    /// In f32, from whoever shows a writer its bytes in the host's order.
    Streamed {
        dims: &'a [usize],
        stream: Box<Stream<'a>>,
    },
}

type Stream<'a> = dyn Fn(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> + 'a;

impl Content<'_> {
    fn dtype_and_shape(&self) -> (Dtype, Vec<usize>) {
        match self.0 {
            Held::Stored(placed) => {
                let dtype = match placed.form().dtype() {
                    DType::U8 => Dtype::U8,
                    DType::BF16 => Dtype::BF16,
                    DType::F16 => Dtype::F16,
                    _ => Dtype::F32,
                };
                (dtype, placed.form().held_dims(placed.dims()))
            }
            Held::Values(weight) | Held::Merged { weight, .. } | Held::Replaced { weight, .. } => {
                (Dtype::F32, weight.dims().to_vec())
            }
            Held::Count(_) => (Dtype::I64, Vec::new()),
            Held::Streamed { dims, .. } => (Dtype::F32, dims.to_vec()),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        let (dtype, shape) = self.dtype_and_shape();
        shape.iter().product::<usize>() * (dtype.bitsize() / 8)
    }

    /// Its shape, if it is saved as f32.
    pub fn float_dims(&self) -> Option<Vec<usize>> {
        let (dtype, shape) = self.dtype_and_shape();
        (dtype == Dtype::F32).then_some(shape)
    }

    /// Overwrites `to`, which is contiguous and has its [`Self::float_dims`], a piece at a time.
    pub(crate) fn copy_to(&self, to: &Tensor) -> Result<()> {
        let flat = to.detach().flatten_all()?;
        let mut first = 0;
        self.write(&mut |bytes| {
            let values = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
            let piece =
                Tensor::from_iter(values, &Device::Cpu)?.to_dtype(to.dtype())?.to_device(to.device())?;
            flat.slice_set(&piece, 0, first)?;
            first += piece.elem_count();
            Ok(())
        })
    }

    fn write(&self, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let floats =
            |values: Vec<f32>| values.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().into_flattened();
        match self.0 {
            Held::Count(count) => write(&count.to_le_bytes()),
            Held::Stored(placed) => placed.pieces().try_for_each(|piece| {
                let mut bytes = placed.bytes(piece)?;
                if cfg!(target_endian = "big") {
                    bytes.chunks_mut(placed.form().dtype().size_in_bytes()).for_each(<[u8]>::reverse);
                }
                write(&bytes)
            }),
            Held::Values(_) | Held::Merged { .. } | Held::Replaced { .. } | Held::Streamed { .. } => {
                self.for_each_piece(&mut |values| write(&floats(values)))
            }
        }
    }

    /// Calls `visit` with its values in order, a piece at a time.
    pub fn for_each_piece(&self, visit: &mut dyn FnMut(Vec<f32>) -> Result<()>) -> Result<()> {
        match self.0 {
            Held::Count(count) => visit(vec![count as f32]),
            Held::Streamed { ref stream, .. } => stream(&mut |bytes| {
                visit(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect())
            }),
            Held::Stored(placed) | Held::Values(placed) => {
                placed.pieces().try_for_each(|piece| visit(placed.values(piece)?))
            }
            Held::Replaced { weight, values: trained, rows } => weight.pieces().try_for_each(|piece| {
                let width = trained.dims()[1];
                let mut values = weight.values(piece.clone())?;
                for run in &rows.runs {
                    let part = piece.start.max(run.rows.start * width)..piece.end.min(run.rows.end * width);
                    if !part.is_empty() {
                        let from = run.slots().start * width + part.start - run.rows.start * width;
                        let own = trained.values(from..from + part.len())?;
                        values[part.start - piece.start..][..own.len()].copy_from_slice(&own);
                    }
                }
                visit(values)
            }),
            Held::Merged { weight, down, up, scale } => {
                let [rank, width] = [down.dims()[0], down.dims()[1]];
                let [down, up] = [down.all_values()?, up.all_values()?];
                weight.pieces().try_for_each(|piece| {
                    let mut values = weight.values(piece.clone())?;
                    // A piece may start and end inside a row.
                    for row in piece.start / width..piece.end.div_ceil(width) {
                        let part = piece.start.max(row * width)..piece.end.min((row + 1) * width);
                        let values = &mut values[part.start - piece.start..part.end - piece.start];
                        for (factor, down) in up[row * rank..][..rank].iter().zip(down.chunks(width)) {
                            let terms = &down[part.start - row * width..];
                            for (value, term) in values.iter_mut().zip(terms) {
                                *value += scale * factor * term;
                            }
                        }
                    }
                    visit(values)
                })
            }
        }
    }
}

type Contents<'a> = Vec<(String, Content<'a>)>;

/// The weights and buffers to which `choose` gives a content.
fn chosen<'a>(
    store: &'a Store,
    choose: impl Fn(Parameter, &Declaration) -> Option<Held<'a>>,
) -> Contents<'a> {
    let entry = |(parameter, declared): (Parameter, &Declaration)| {
        let content = choose(parameter, declared)?;
        let count = (declared.role == Role::Counter).then(|| Held::Count(store.counter(parameter).get()));
        Some((declared.name.clone(), Content(count.unwrap_or(content))))
    };
    store.parameters.iter().filter(|entry| entry.1.role.is_weight()).filter_map(entry).collect()
}

/// A checkpoint's weights and buffers. A frozen weight keeps its type, so that a run resumes in the same memory.
pub(crate) fn contents(store: &Store) -> Contents<'_> {
    chosen(store, |parameter, _| {
        let placed = store.weight(parameter);
        Some(if placed.form().code().is_none() { Held::Stored(placed) } else { Held::Values(placed) })
    })
}

/// What LoRA has trained, and whatever else the starting weights cannot give, under PEFT's names.
pub(crate) fn adapter_contents(store: &Store) -> Contents<'_> {
    let own = chosen(store, |parameter, declared| {
        declared.is_in_adapter.then(|| Held::Values(store.weight(parameter)))
    });
    let stored_name = |name: &str| match name.rsplit_once('.') {
        // PEFT moves a layer that it adapts into one of its own.
        Some((layer, last)) if store.parameters.find(&format!("{layer}{}", HALVES[0])).is_some() => {
            format!("{PREFIX}{}.base_layer.{last}", peft_name(layer))
        }
        _ => format!("{PREFIX}{}", peft_name(name)),
    };
    own.into_iter().map(|(name, content)| (stored_name(&name), content)).collect()
}

/// The model's own weights and buffers in f32, with any adapters merged into them.
pub(crate) fn merged_contents(store: &Store) -> Contents<'_> {
    let is_lora = store.parameters.has_adapters();
    chosen(store, |parameter, declared| {
        let weight = store.weight(parameter);
        if let Some(rows) = &store.parameters[parameter].token_rows {
            return Some(Held::Replaced { weight, values: store.weight(rows.values), rows });
        }
        let is_merged = is_lora && HALVES.iter().chain([&TOKEN_ROWS]).any(|end| declared.name.ends_with(end));
        (!is_merged).then(|| match declared.adapter {
            Some(it) => {
                Held::Merged { weight, down: store.weight(it.down), up: store.weight(it.up), scale: it.scale }
            }
            None => Held::Values(weight),
        })
    })
}

/// `path` is what errors call `out`.
pub(crate) fn write_tensors(out: &mut dyn Write, path: &Path, tensors: &[(String, Content)]) -> Result<()> {
    // The widest types come first, so that every tensor is aligned to its own.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, content)| std::cmp::Reverse(content.dtype_and_shape().0.bitsize()));
    let mut end = 0;
    let infos = tensors.iter().map(|(name, content)| {
        let (dtype, shape) = content.dtype_and_shape();
        end += content.bytes();
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (end - content.bytes(), end) })
    });
    let metadata = Metadata::new(Some([("format".into(), "pt".into())].into()), infos.collect());
    let metadata = metadata.map_err(|cause| Error::Model(cause.to_string()))?;
    let mut header = serde_json::to_vec(&metadata).map_err(|cause| Error::Model(cause.to_string()))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut write = |bytes: &[u8]| out.write_all(bytes).map_err(Error::io(path));
    write(&(header.len() as u64).to_le_bytes())?;
    write(&header)?;
    tensors.iter().try_for_each(|(_, content)| content.write(&mut write))
}

/// A file that appears whole or not at all.
fn save(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let done = write_synced(&partial, fill)
        .and_then(|_| sys::folder::rename(&partial, path).map_err(Error::io(path)));
    if done.is_err() {
        // The first failure is the one to report.
        let _ = std::fs::remove_file(&partial);
    }
    done
}

pub(crate) fn save_weights(store: &Store, path: &Path) -> Result<()> {
    save(path, |out| write_tensors(out, path, &merged_contents(store)))
}

/// PEFT's two files, in `folder`.
pub(crate) fn save_adapter(store: &Store, config: &serde_json::Value, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
    let path = &folder.join(ADAPTER_MODEL);
    save(path, |out| write_tensors(out, path, &adapter_contents(store)))?;
    let path = &folder.join(ADAPTER_CONFIG);
    save(path, |out| serde_json::to_writer_pretty(out, config).map_err(|cause| Error::io(path)(cause.into())))
}
