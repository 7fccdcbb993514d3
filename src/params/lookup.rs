//! A parameter's gradient while backward gathers it.

use crate::Result;
use crate::ops::embedding::Scatter;
use crate::ops::{Array, Backend};

/// One lookup's part of a table's gradient: row `i` of `dy` belongs to row `ids[i]`.
#[derive(Clone)]
pub(crate) struct Lookup {
    pub dy: Array,
    pub ids: Array,
    pub padding: Option<u32>,
}

impl Lookup {
    /// Adds to `dtable`, which is the table's gradient from row `first` on.
    pub(super) fn scatter(&self, backend: &Backend, first: usize, dtable: &Array) -> Result<()> {
        backend.run(Scatter { dy: &self.dy, ids: &self.ids, padding: self.padding, first, dtable })
    }
}

#[derive(Clone)]
pub(crate) enum Gradient {
    Unreached,
    Whole(Array),
    /// All of it has been written to where it is offloaded.
    Away,
    Lookups(Vec<Lookup>),
}
