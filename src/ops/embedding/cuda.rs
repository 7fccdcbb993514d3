//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::{
    CudaForm, Hardware, Kind, Numbers, Queue, Span, launch, optional_id, room, twins,
};
use crate::backend::total;

twins! {
    Gather { table: Numbers, ids: Span, out: Span, flag: Span, first: usize, end: usize, words: usize, width: usize, count: usize }
    LinkRows { ids: Span, links: Span, first: usize, end: usize, count: usize, padding: u64 }
    Scatter { dy: Span, ids: Span, links: Span, dtable: Span, first: usize, width: usize, count: usize }
}

/// The size of the kernels' `Link`.
const LINK: usize = 16;

// SAFETY: `out` has a row for each id, and the kernel skips an id outside these rows.
unsafe impl CudaForm for super::Gather<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { table, first, words, ids, out, totals } = *self;
        let end = first + table.height();
        let width = table.width();
        let count = ids.len();
        let flag = launch::total(totals, total::BAD_IDS)?;
        let table = Numbers::of(table)?;
        let kernel =
            Gather { table, ids: ids.into(), out: out.into(), flag, first, end, words, width, count };
        queue.typed(Kind::of(out)?, out.len() + 1, kernel)
    }
}

// SAFETY: `dy` has a row for each id, and only an id inside `dtable` leads a sum.
unsafe impl CudaForm for super::Scatter<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&[self.ids.len().saturating_mul(LINK)])
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { dy, ids, padding, first, dtable } = *self;
        let end = first + dtable.height();
        let width = dtable.width();
        let count = ids.len();
        let ids = ids.into();
        let [links] = queue.split([count * LINK])?;
        queue.untyped(count, LinkRows { ids, links, first, end, count, padding: optional_id(padding) })?;
        let kernel = Scatter { dy: dy.into(), ids, links, dtable: dtable.into(), first, width, count };
        queue.typed(Kind::of(dy)?, dy.len(), kernel)
    }
}
