//! The inputs that several kinds of model share.

use candle_core::{DType, Device, Tensor};
use ckpt_train::models::NO_TARGET;
use ckpt_train::{Batch, Error, Result};

use super::kind::{Setup, Shapes};
use crate::data::{HostBatch, Task};

/// For a batch of other examples than the kind's spec asks for, which no reader gives.
pub(super) fn other_examples() -> Error {
    Error::Model("the data's batches are not of the form that the model takes".into())
}

/// The shapes of [`images`].
pub(super) fn image_shapes(Setup { data, rows, .. }: Setup) -> Shapes {
    let [height, width] = data.task().extents();
    let images = match data.task() {
        Task::Images { floats: true, .. } => (DType::F32, vec![rows, 3, height, width]),
        _ => (DType::U8, vec![rows, height, width, 3]),
    };
    vec![images, (DType::U32, vec![rows])]
}

/// Images and their labels.
pub(super) fn images(host: HostBatch) -> Result<Batch> {
    let (images, labels) = match host {
        HostBatch::Pixels { pixels, labels, height, width } => {
            (Tensor::from_vec(pixels, (labels.len(), height, width, 3), &Device::Cpu)?, labels)
        }
        HostBatch::Floats { values, labels, height, width } => {
            (Tensor::from_vec(values, (labels.len(), 3, height, width), &Device::Cpu)?, labels)
        }
        _ => return Err(other_examples()),
    };
    Ok(Batch::new([images, Tensor::new(labels, &Device::Cpu)?]))
}

/// Texts' ids, a mask that is 0 for padding, and their labels.
pub(super) fn labelled(host: HostBatch) -> Result<[Tensor; 3]> {
    let HostBatch::Labelled { ids, lengths, labels } = host else { return Err(other_examples()) };
    let width = ids.len() / labels.len();
    let mut mask = vec![0_u32; ids.len()];
    for (row, length) in mask.chunks_mut(width).zip(lengths) {
        row[..length].fill(1);
    }
    let rows = |values| Tensor::from_vec(values, (labels.len(), width), &Device::Cpu);
    Ok([rows(ids)?, rows(mask)?, Tensor::new(labels, &Device::Cpu)?])
}

/// Conversations' ids, the id after each, and which conversation each is of. All are `[rows, length]`.
pub(super) fn packed(inputs: Vec<u32>, targets: Vec<u32>, sequences: Vec<u32>, rows: usize) -> Result<Batch> {
    let count = targets.iter().filter(|&&id| id != NO_TARGET).count();
    let tensor = |ids: Vec<u32>| Tensor::from_vec(ids, (rows, ()), &Device::Cpu);
    Ok(Batch::new([tensor(inputs)?, tensor(targets)?, tensor(sequences)?]).with_count(count))
}

/// A text's ids and the id after each. Both are `[rows, length]` until `arrange` has had them.
pub(super) fn text(host: HostBatch, arrange: fn(Tensor) -> candle_core::Result<Tensor>) -> Result<Batch> {
    let HostBatch::Text { inputs, targets, rows } = host else { return Err(other_examples()) };
    let count = targets.iter().filter(|&&id| id != NO_TARGET).count();
    let tensor = |ids: Vec<u32>| arrange(Tensor::from_vec(ids, (rows, ()), &Device::Cpu)?);
    Ok(Batch::new([tensor(inputs)?, tensor(targets)?]).with_count(count))
}
