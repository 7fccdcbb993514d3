//! Sums along rows, for norms.

use super::driver::{Kernel, Kind, Span};
use super::launch::{Queue, room, twins};
use crate::Result;
use crate::backend::array::Array;

/// Two figures for each row, which `parts` threads gather.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Figures {
    pairs: Span,
    rows: usize,
    width: usize,
    parts: usize,
}

twins! {
    JoinRows { figures: Figures }
}

/// Threads for each row: a warp at most.
fn parts(x: &Array) -> usize {
    x.width().div_ceil(8).min(32)
}

pub(crate) fn figure_bytes(x: &Array) -> usize {
    x.height().saturating_mul(parts(x) * 2 * size_of::<f32>())
}

pub(crate) fn row_workspace(x: &Array) -> usize {
    room(&[figure_bytes(x)])
}

impl Figures {
    pub(crate) fn of(queue: Queue, x: &Array) -> Result<Self> {
        let [pairs] = queue.split([figure_bytes(x)])?;
        Ok(Self { pairs, rows: x.height(), width: x.width(), parts: parts(x) })
    }

    /// Runs the kernel that leaves each part's figures, and joins those of each row.
    pub(crate) fn gather(self, queue: Queue, kind: Kind, first: impl Kernel) -> Result<()> {
        queue.typed(kind, self.rows * self.parts, first)?;
        queue.untyped(self.rows, JoinRows { figures: self })
    }
}
