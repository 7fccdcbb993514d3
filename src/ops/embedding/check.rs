//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{Gather, Scatter};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::{Array, total};

pub(crate) const CASES: &[Case] = &[("embedding", embedding)];

fn embedding(d: &mut Draw) -> Result<Vec<Array>> {
    let words = d.size(9, 300);
    let width = d.size(40, 600);
    let count = d.size(30, 500);
    let bound = words + d.below(2);
    let table = d.wide(&[words, width])?;
    let ids = d.integers(&[count], DType::U32, bound)?;
    let out = d.output(&[count, width])?;
    let totals = d.backend.zeros(&[total::COUNT], DType::F64)?;
    let narrow = d.activation(&[words, width])?;
    let middle = d.below(words);
    for (whole, rows) in [(&table, middle..words), (&narrow, 0..middle)] {
        let first = rows.start;
        d.backend.run(Gather {
            table: &whole.narrow(rows)?,
            first,
            words,
            ids: &ids,
            out: &out,
            totals: &totals,
        })?;
    }
    let first = d.below(words / 2 + 1);
    let padding = d.flip().then_some(first as u32);
    d.backend.run(Scatter {
        dy: &d.activation(&[count, width])?,
        ids: &ids,
        padding,
        first,
        dtable: &table.narrow(first..words)?,
    })?;
    Ok(vec![out, table, totals])
}
