//! Taking an array's memory away from under its views, and giving it back, for kept activations.

use std::rc::Rc;

use super::array::Array;
use super::buffer::{Buffer, Ownership};
use super::executor::Backend;
use crate::Result;
use crate::error::require;

impl Backend {
    /// Moves the memory of `whole`, which is all of its buffer, to the result. No view of it can be used until
    /// [`Self::restore`].
    pub(crate) fn evict(&self, whole: &Array) -> Result<Array> {
        let buffer = whole.buffer();
        // The views and the tape's record of them stay.
        let bytes = buffer.lease.resize(self.kernels().footprint(0));
        let moved = Buffer::new(None, Ownership::Temporary, self.count(bytes))?;
        moved.swap_memory(buffer);
        Ok(Array::new(Rc::new(moved), whole.dims(), whole.dtype()))
    }

    /// Gives an evicted array the memory of `from`, which has its size and type and no other holder.
    pub(crate) fn restore(&self, whole: &Array, from: Array) -> Result<()> {
        require!(
            from.is_sole() && from.len() == whole.len() && from.dtype() == whole.dtype(),
            "cannot restore {whole} from {from}"
        );
        whole.buffer().swap_memory(from.buffer());
        let (_, bytes) = from.allocation();
        drop(from);
        whole.buffer().lease.resize(bytes);
        Ok(())
    }
}
