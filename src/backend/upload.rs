//! Batches on their way from the host to a GPU: through pinned memory, on the stream for copies.
//!
//! The host does not wait for a copy. A batch that has been announced is sent as soon as the step before it
//! has been queued: the host fills the pinned memory while the GPU is still in that step's backward.

use std::cell::RefCell;
use std::rc::Rc;

use candle_core::{Tensor, TensorId};

use super::cuda::bus::{Bus, Direction, Pinned, Ticket};
use super::kernels::Kernels;
use super::storage::{self, Extent};
use crate::{Bytes, Error, Result};

/// The least pinned memory that is taken.
const LEAST_BYTES: usize = 1 << 20;
/// Each tensor starts on a multiple of this.
const ALIGNMENT: usize = 256;

/// Pinned memory that is filled from its start to its end, and then again.
struct Staging {
    memory: Rc<dyn Pinned>,
    size: usize,
    used: usize,
}

/// A copy that has been started.
struct Upload {
    kernels: Rc<dyn Kernels>,
    source: TensorId,
    /// Flat, on the GPU.
    tensor: Tensor,
    ticket: Option<Ticket>,
}

impl Upload {
    /// From here on, the GPU's work may use the tensor, or free it.
    fn finish(&mut self) -> Result<()> {
        self.ticket.take().zip(self.kernels.bus()).map_or(Ok(()), |(ticket, bus)| bus.finish(ticket))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // Whoever wanted the tensor has called `finish`.
        let _ = self.finish();
    }
}

pub(crate) struct Uploads {
    /// The next batch, and the most that the gauge may show once it is on the GPU.
    announced: RefCell<Option<(Vec<Tensor>, Bytes)>>,
    /// Dropped before the memory that they read.
    ahead: RefCell<Vec<Upload>>,
    staging: RefCell<Option<Staging>>,
    kernels: Rc<dyn Kernels>,
}

impl Uploads {
    pub(super) fn new(kernels: Rc<dyn Kernels>) -> Self {
        Self {
            announced: RefCell::default(),
            ahead: RefCell::default(),
            staging: RefCell::default(),
            kernels,
        }
    }

    /// Names the batch after the one that is about to be used. Its tensors must not change until they are taken.
    pub(crate) fn announce(&self, tensors: &[Tensor], ceiling: Bytes) {
        self.announced.replace(Some((tensors.to_vec(), ceiling)));
    }

    /// Starts the announced batch's copies, as far as there is room. What is left goes when it is taken.
    pub(crate) fn send_ahead(&self) {
        self.ahead.take();
        let Some((tensors, ceiling)) = self.announced.take() else { return };
        for tensor in &tensors {
            let bytes = Bytes::new((tensor.elem_count() * tensor.dtype().size_in_bytes()) as u64);
            if self.kernels.gauge().held() + bytes <= ceiling {
                // A failure comes up again when the tensor is taken.
                self.ahead.borrow_mut().extend(self.send(tensor).ok());
            }
        }
    }

    /// The elements of the host's `tensor`, flat, on the GPU.
    pub(super) fn take(&self, tensor: &Tensor) -> Result<Tensor> {
        let place = self.ahead.borrow().iter().position(|upload| upload.source == tensor.id());
        let mut upload = match place {
            Some(place) => self.ahead.borrow_mut().remove(place),
            None => self.send(tensor)?,
        };
        upload.finish().map(|()| upload.tensor.clone())
    }

    fn send(&self, source: &Tensor) -> Result<Upload> {
        let bus = self.kernels.bus().ok_or_else(|| Error::Model("only a GPU takes uploads".into()))?;
        let flat = source.detach().contiguous()?.flatten_all()?;
        let element = flat.dtype().size_in_bytes();
        let bytes = flat.elem_count() * element;
        let pinned = self.stage(bus, bytes)?;
        storage::read_locked(&flat, |from| {
            // SAFETY: the elements are locked for reading, and no copy uses that much pinned memory.
            unsafe { std::ptr::copy_nonoverlapping(from as *const u8, pinned as *mut u8, bytes) };
            Ok(())
        })?;
        // SAFETY: nothing gets the tensor before the copy that fills it has been waited for.
        let tensor = unsafe { Tensor::empty(flat.elem_count(), flat.dtype(), self.kernels.device()) }?;
        let Extent { address, .. } = storage::inspect(&tensor)?.1;
        // SAFETY: the upload holds the tensor until it has finished, and `stage` waits before it reuses memory.
        let ticket =
            (bytes > 0).then(|| unsafe { bus.start(Direction::In, address, pinned, bytes) }).transpose()?;
        Ok(Upload { kernels: self.kernels.clone(), source: source.id(), tensor, ticket })
    }

    /// The address of `bytes` of pinned memory that no copy uses.
    fn stage(&self, bus: &dyn Bus, bytes: usize) -> Result<usize> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let mut slot = self.staging.borrow_mut();
        if slot.as_ref().is_some_and(|staging| staging.used + bytes > staging.size) {
            bus.synchronise()?;
            *slot = slot.take().filter(|old| 2 * bytes <= old.size).map(|old| Staging { used: 0, ..old });
        }
        let staging = match &mut *slot {
            Some(staging) => staging,
            // With room to spare, it is a batch's largest tensor that starts again, and so waits only for the
            // batches before. Its small ones would wait for it, and so for the whole of the step in hand.
            empty => {
                let size = (2 * bytes + bytes / 2).max(LEAST_BYTES);
                empty.insert(Staging { memory: bus.pin(size)?, size, used: 0 })
            }
        };
        let address = staging.memory.address() + staging.used;
        staging.used += bytes;
        Ok(address)
    }
}

#[cfg(unix)]
#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::super::executor::Backend;
    use super::*;

    fn counting(first: u32, count: u32) -> Tensor {
        Tensor::arange(first, first + count, &Device::Cpu).unwrap()
    }

    fn values(tensor: &Tensor) -> Vec<u32> {
        tensor.flatten_all().unwrap().to_vec1().unwrap()
    }

    #[test]
    fn batches_that_are_sent_ahead_arrive_whole_as_the_pinned_memory_is_reused_and_grown() {
        let backend = Backend::emulated_cuda();
        let uploads = backend.uploads();
        for size in [10, 100_000, 200_000, 0, 700_000] {
            let batch: Vec<Tensor> = (0..4).map(|index| counting(index * size, size)).collect();
            uploads.announce(&batch, Bytes::new(u64::MAX));
            uploads.send_ahead();
            assert_eq!(uploads.ahead.borrow().len(), batch.len());
            for tensor in &batch {
                assert!(values(&uploads.take(tensor).unwrap()) == values(tensor), "{size}");
            }
            assert!(uploads.ahead.borrow().is_empty());
        }
    }

    #[test]
    fn a_batch_with_no_room_goes_when_it_is_taken_and_a_view_goes_alone() {
        let backend = Backend::emulated_cuda();
        let uploads = backend.uploads();
        let whole = counting(0, 12).reshape((3, 4)).unwrap();
        uploads.announce(std::slice::from_ref(&whole), Bytes::default());
        uploads.send_ahead();
        assert!(uploads.ahead.borrow().is_empty());
        assert_eq!(values(&uploads.take(&whole).unwrap()), values(&whole));
        assert_eq!(values(&uploads.take(&whole.narrow(0, 2, 1).unwrap()).unwrap()), [8, 9, 10, 11]);
        assert_eq!(values(&uploads.take(&whole.narrow(1, 1, 1).unwrap()).unwrap()), [1, 5, 9]);
    }
}
