//! Stretches of memory outside the budget.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;
use serde::Serialize;

use super::file::OffloadFile;
use crate::backend::cuda::bus::Pinned;
use crate::backend::meter::Account;

/// Where something lives between its uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Place {
    /// In the memory that the budget is about.
    Device,
    /// In a GPU's host's memory, pinned.
    Host,
    /// In a scratch file.
    Disk,
    /// In the file of weights that it came from, which is only read.
    File,
}

pub(super) enum Backing {
    /// While sizing, or until the weights' file is known.
    Absent,
    /// From this offset on.
    File(Arc<OffloadFile>, u64),
    Pinned(Rc<dyn Pinned>),
}

/// The bytes of one tensor, or of the kept activations.
pub(crate) struct Region {
    pub place: Place,
    /// Whom its traffic is put down to.
    pub(super) owner: usize,
    /// Of the arrays that are read from it.
    pub(super) account: Account,
    pub bytes: u64,
    pub(super) backing: Backing,
}

/// Some elements of a region.
#[derive(Clone)]
pub(crate) struct Extent {
    pub region: Rc<Region>,
    /// In bytes.
    pub start: u64,
    pub len: usize,
    pub dtype: DType,
}

/// Tells extents apart, for as long as their regions live.
pub(super) type ExtentId = (usize, u64, usize);

impl Extent {
    pub(super) fn bytes(&self) -> u64 {
        (self.len as u64).saturating_mul(self.dtype.size_in_bytes() as u64)
    }

    pub(super) fn id(&self) -> ExtentId {
        (Rc::as_ptr(&self.region).addr(), self.start, self.len)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let is_before = |first: &Self, second: &Self| first.start + first.bytes() <= second.start;
        Rc::ptr_eq(&self.region, &other.region) && !is_before(self, other) && !is_before(other, self)
    }

    /// Whether reading it is a mere copy from the system's cache of a file of weights.
    pub(super) fn is_at_hand(&self) -> bool {
        matches!(&self.region.backing, Backing::File(file, offset) if file.is_at_hand(offset + self.start, self.bytes()))
    }

    pub(super) fn is_inside_its_region(&self) -> bool {
        self.start.checked_add(self.bytes()).is_some_and(|end| end <= self.region.bytes)
    }
}
