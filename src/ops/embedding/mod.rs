//! Rows of a table, by id, and their gradients.

pub(super) mod check;
mod cpu;
mod cuda;
mod portable;

use candle_core::DType;

use crate::backend::{Array, Contract, Operands, Work, total};

/// Row `ids[i]` of a table of `words` rows becomes row `i` of `out`; zeros for an id out of range.
///
/// `table` is its rows from `first` on, in any float type. The rows of `out` for its other ids are left alone.
pub(crate) struct Gather<'a> {
    pub table: &'a Array,
    pub first: usize,
    pub words: usize,
    pub ids: &'a Array,
    pub out: &'a Array,
    pub totals: &'a Array,
}

impl Contract for Gather<'_> {
    fn is_void(&self) -> bool {
        self.out.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { table, first, words, ids, out, totals } = *self;
        let dtype = list.activation_type(out);
        let table_type = list.activation_type(table);
        list.reads(table, table_type, table.len());
        list.require(first.saturating_add(table.height()) <= words);
        list.reads(ids, DType::U32, ids.len());
        list.writes(out, dtype, ids.len().saturating_mul(table.width()));
        list.writes(totals, DType::F64, total::COUNT);
    }

    fn work(&self) -> Work {
        let Self { out, .. } = *self;
        Work::over([out]).and(out.len(), DType::F32)
    }
}

/// Adds row `i` of `dy` to row `ids[i] - first` of `dtable`, unless that id is `padding` or out of range.
pub(crate) struct Scatter<'a> {
    pub dy: &'a Array,
    pub ids: &'a Array,
    pub padding: Option<u32>,
    pub first: usize,
    pub dtable: &'a Array,
}

impl Contract for Scatter<'_> {
    fn is_void(&self) -> bool {
        self.dy.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { dy, ids, first, dtable, .. } = *self;
        let dtype = list.activation_type(dy);
        list.reads(dy, dtype, ids.len().saturating_mul(dtable.width()));
        list.reads(ids, DType::U32, ids.len());
        list.writes(dtable, DType::F32, dtable.len());
        list.require(first.checked_add(dtable.height()).is_some());
    }

    fn work(&self) -> Work {
        let Self { dy, .. } = *self;
        Work::over([dy]).and(dy.len(), DType::F32)
    }
}
