//! What a stage keeps for its backward, while it is outside the budgeted memory.

use crate::Result;
use crate::ops::Array;
use crate::ops::transfer::Extent;
use crate::params::Store;

/// Stages end in the reverse of their order, so these lie on a stack.
pub(super) struct Offloaded {
    arrays: Vec<(Array, Extent)>,
    /// Where the next stage's go.
    pub end: u64,
}

impl Offloaded {
    /// Takes away the memory of `arrays`, which are whole buffers, and puts their elements from `start` on.
    pub(super) fn new(store: &Store, arrays: impl Iterator<Item = Array>, start: u64) -> Result<Self> {
        let mut offloaded = Self { arrays: Vec::new(), end: start };
        for array in arrays.filter(|array| !array.is_empty()) {
            let extent = store.room_for_activations(offloaded.end, &array)?;
            store.transfers.write_now(&extent, store.backend().evict(&array)?)?;
            offloaded.end += array.bytes() as u64;
            offloaded.arrays.push((array, extent));
        }
        Ok(offloaded)
    }

    pub(super) fn restore(self, store: &Store) -> Result<()> {
        let restore = |(array, extent)| store.backend().restore(&array, store.transfers.read_now(&extent)?);
        self.arrays.into_iter().try_for_each(restore)
    }
}
