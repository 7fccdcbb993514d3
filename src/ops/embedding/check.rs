//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{Gather, Scatter};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, flag, keep_where, rows, usable};
use crate::backend::{Array, total};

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

pub(crate) const CASES: &[Case] = &[("embedding", embedding)];

fn embedding(d: &mut Draw) -> Result<Vec<Array>> {
    let words = d.size(9, 300);
    let width = d.size(40, 600);
    let count = d.size(30, 500);
    let bound = words + d.below(2);
    let table = d.wide(&[words, width])?;
    let ids = &d.integers(&[count], DType::U32, bound)?;
    let out = d.output(&[count, width])?;
    let totals = d.backend.zeros(&[total::COUNT], DType::F64)?;
    let narrow = d.activation(&[words, width])?;
    let middle = d.below(words);
    for (whole, rows) in [(&table, middle..words), (&narrow, 0..middle)] {
        let first = rows.start;
        let table = &whole.narrow(rows)?;
        d.backend.run(Gather { table, first, words, ids, out: &out, totals: &totals })?;
    }
    let first = d.below(words / 2 + 1);
    let padding = d.flip().then_some(first as u32);
    let dy = &d.activation(&[count, width])?;
    d.backend.run(Scatter { dy, ids, padding, first, dtable: &table.narrow(first..words)? })?;
    Ok(vec![out, table, totals])
}
