//! An array's bytes to and from the host, at once.

use crate::Result;
use crate::backend::array::Array;
use crate::backend::buffer::{self, Access};
use crate::backend::cuda::bus::Direction;
use crate::backend::executor::Backend;
use crate::error::require;

impl Backend {
    /// Overwrites `array` with `bytes`, which are its elements in the host's order.
    pub(crate) fn upload(&self, array: &Array, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice is only read.
        unsafe { self.copy_now(Direction::In, array, bytes.as_ptr() as usize, bytes.len()) }
    }

    pub(crate) fn download(&self, array: &Array, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is ours to write.
        unsafe { self.copy_now(Direction::Out, array, bytes.as_mut_ptr() as usize, bytes.len()) }
    }

    /// # Safety
    /// `len` bytes at `host` must be good for the copy until this returns.
    unsafe fn copy_now(&self, direction: Direction, array: &Array, host: usize, len: usize) -> Result<()> {
        require!(len == array.bytes(), "cannot copy {len} bytes to or from {array}");
        if len == 0 {
            return Ok(());
        }
        let access = if direction == Direction::In { Access::Write } else { Access::Read };
        buffer::hold(&[(array.buffer(), access)], &mut || {
            let Some(bus) = self.kernels().bus() else {
                let own = array.address();
                let [from, to] = if direction == Direction::In { [host, own] } else { [own, host] };
                // SAFETY: the array is held for this use, and no slice of it exists outside a call.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
                return Ok(());
            };
            // SAFETY: both sides stay until the copy has been waited for.
            let ticket = unsafe { bus.start(direction, array.address(), host, len) }?;
            bus.finish(ticket).and(bus.synchronise())
        })
    }
}
