//! One transfer, from its start to its end.

use super::region::{Backing, Extent};
use super::worker::{HostMemory, Job, Receipt, Worker};
use crate::backend::array::Array;
use crate::backend::cuda::bus::{Direction, Ticket};
use crate::backend::executor::Backend;
use crate::error::require;
use crate::{Error, Result};

enum Progress {
    Worker(Receipt),
    Bus(Ticket),
}

/// It holds its array until the transfer has ended, and dropping it waits for that.
pub(crate) struct Flight {
    backend: Backend,
    direction: Direction,
    pub(super) extent: Extent,
    pub(super) array: Array,
    progress: Option<Progress>,
}

impl Flight {
    /// # Safety
    /// Until the flight has ended, nothing else may write `array`'s elements, or read them if they are coming in.
    pub(super) unsafe fn start<'a>(
        backend: &Backend,
        worker: impl FnOnce() -> Result<&'a Worker>,
        direction: Direction,
        extent: Extent,
        array: Array,
    ) -> Result<Self> {
        if backend.is_sizing() {
            return Ok(Self { backend: backend.clone(), direction, extent, array, progress: None });
        }
        require!(
            extent.bytes() == array.bytes() as u64 && extent.is_inside_its_region(),
            "{array} does not fit the room that was planned for offloading it"
        );
        let bytes = array.bytes();
        let progress = match (&extent.region.backing, backend.kernels().bus(), array.fixed_address()) {
            // A copy on a thread of its own would only hold up one of the others, and with it the rest.
            (Backing::File(file, offset), None, Some(address))
                if direction == Direction::In && extent.is_at_hand() =>
            {
                // SAFETY: these are the array's bytes, and the caller keeps others from them.
                let to = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) };
                file.read_together(to, offset + extent.start).map(|()| None)?
            }
            (Backing::File(file, offset), bus, address) => {
                let memory = match address.filter(|_| bus.is_none()) {
                    Some(address) => HostMemory::Lent { address, bytes },
                    None => HostMemory::Staged(stage(backend, direction, &array)?),
                };
                let job = Job { direction, file: file.clone(), offset: offset + extent.start, memory };
                // SAFETY: the flight keeps the array, and the caller keeps others from it.
                Some(Progress::Worker(unsafe { worker()?.submit(job) }?))
            }
            (Backing::Pinned(pinned), Some(bus), Some(address)) => {
                let host = pinned.address() + extent.start as usize;
                // SAFETY: as above. The extent lies inside the pinned memory, which outlasts its copies.
                Some(Progress::Bus(unsafe { bus.start(direction, address, host, bytes) }?))
            }
            (Backing::Pinned(pinned), Some(bus), None) if direction == Direction::Out => {
                bus.synchronise()?;
                let start = (pinned.address() + extent.start as usize) as *mut u8;
                // SAFETY: the extent lies inside the pinned memory, and no copy is running.
                backend.download(&array, unsafe { std::slice::from_raw_parts_mut(start, bytes) })?;
                None
            }
            _ => return Err(Error::Model("an offloaded tensor is used before it is loaded".into())),
        };
        Ok(Self { backend: backend.clone(), direction, extent, array, progress })
    }

    /// Waits for it, and gives its array.
    pub(crate) fn land(mut self) -> Result<Array> {
        self.finish().map(|()| self.array.clone())
    }

    /// From here on, the array may be used.
    pub(super) fn finish(&mut self) -> Result<()> {
        match self.progress.take() {
            None => Ok(()),
            Some(Progress::Bus(ticket)) => {
                self.backend.kernels().bus().map_or(Ok(()), |bus| bus.finish(ticket))
            }
            Some(Progress::Worker(receipt)) => match receipt.wait()? {
                HostMemory::Staged(bytes) if self.direction == Direction::In => {
                    self.backend.upload(&self.array, &bytes)
                }
                _ => Ok(()),
            },
        }
    }
}

/// Host memory for an array that the worker cannot reach.
fn stage(backend: &Backend, direction: Direction, array: &Array) -> Result<Vec<u8>> {
    let mut bytes = vec![0; array.bytes()];
    if direction == Direction::Out {
        backend.download(array, &mut bytes)?;
    }
    Ok(bytes)
}

impl Drop for Flight {
    fn drop(&mut self) {
        // Whoever wanted the result has called `finish`.
        let _ = self.finish();
    }
}
