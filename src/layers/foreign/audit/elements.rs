//! Sums and steps over a tensor's elements, with no temporary copy: one weight may be most of a model.

use candle_core::{CpuStorage, DType, Device, Storage, Tensor, WithDType};

use crate::random::Key;
use crate::{Error, Result};

/// A random vector of ones and minus ones.
#[derive(Clone, Copy)]
pub(super) struct Direction(pub Key);

/// A contiguous tensor's elements.
enum Elements<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
}

fn with_elements<T>(tensor: &Tensor, work: impl FnOnce(Elements) -> T) -> Result<T> {
    let dtype = if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let tensor = tensor.detach().to_dtype(dtype)?.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let range = layout.start_offset()..layout.start_offset() + tensor.elem_count();
    match &*storage {
        Storage::Cpu(CpuStorage::F32(all)) => Ok(work(Elements::F32(&all[range]))),
        Storage::Cpu(CpuStorage::F64(all)) => Ok(work(Elements::F64(&all[range]))),
        _ => Err(Error::Model("a module must give its results on its inputs' device".into())),
    }
}

pub(super) fn norm(tensor: &Tensor) -> Result<f64> {
    let squares: f64 = with_elements(tensor, |elements| match elements {
        Elements::F32(all) => all.iter().map(|&x| f64::from(x) * f64::from(x)).sum(),
        Elements::F64(all) => all.iter().map(|x| x * x).sum(),
    })?;
    Ok(squares.sqrt())
}

impl Direction {
    /// Calls `visit` with each element and its sign.
    fn zip<T: WithDType>(self, elements: &[T], mut visit: impl FnMut(f64, f64)) {
        for (index, some) in (0..).zip(elements.chunks(64)) {
            let bits = self.0.bits(index);
            for (bit, element) in some.iter().enumerate() {
                visit(element.to_f64(), 1.0 - 2.0 * f64::from((bits >> bit) as u8 & 1));
            }
        }
    }

    pub(super) fn dot(self, tensor: &Tensor) -> Result<f64> {
        let mut sum = 0.0;
        with_elements(tensor, |elements| match elements {
            Elements::F32(all) => self.zip(all, |x, sign| sum += x * sign),
            Elements::F64(all) => self.zip(all, |x, sign| sum += x * sign),
        })?;
        Ok(sum)
    }

    /// `from`, with each element moved by `step`.
    pub(super) fn moved(self, from: &Tensor, step: f64) -> Result<Tensor> {
        let moved = with_elements(from, |elements| match elements {
            Elements::F32(all) => self.moved_elements(all, step),
            Elements::F64(all) => self.moved_elements(all, step),
        })?;
        Ok(moved?.reshape(from.shape())?.to_dtype(from.dtype())?)
    }

    fn moved_elements<T: WithDType>(self, from: &[T], step: f64) -> candle_core::Result<Tensor> {
        let mut moved = Vec::with_capacity(from.len());
        self.zip(from, |x, sign| moved.push(T::from_f64(x + step * sign)));
        Tensor::from_vec(moved, from.len(), &Device::Cpu)
    }
}
