//! In Candle's own operations.

use candle_core::Tensor;

use super::{Gather, Scatter};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{flag, keep_where, rows, usable};

impl PortableForm for Gather<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { table, first, words, ids, out, totals } = *self;
        let [ids, used, bad] = usable(ids, words, None)?;
        let end = first + table.height();
        let found = rows(table)?.pad_with_zeros(0, first, words - end)?.index_select(&ids, 0)?;
        let is_here = ids.ge(first as u32)?.minimum(&ids.lt(end as u32)?)?.unsqueeze(1)?;
        let is_written = is_here.maximum(&bad)?.broadcast_as(found.shape())?;
        out.store(&is_written.where_cond(&keep_where(&used, &found)?, &rows(out)?)?)?;
        flag(totals, &bad)
    }
}

impl PortableForm for Scatter<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { dy, ids, padding, first, dtable } = *self;
        let [ids, used, _] = usable(ids, first + dtable.height(), padding)?;
        let first = Tensor::full(first as u32, ids.shape(), ids.device())?;
        let used = used.minimum(&ids.ge(&first)?.unsqueeze(1)?)?;
        let ids = (ids.maximum(&first)? - &first)?;
        dtable.store(&rows(dtable)?.index_add(&ids, &keep_where(&used, &rows(dy)?)?, 0)?)
    }
}
