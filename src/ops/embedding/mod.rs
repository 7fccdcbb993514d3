//! Rows of a table, by id, and their gradients.

pub(super) mod check;
mod cpu;
mod cuda;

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
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { table, first, words, ids, out, totals } = *self;
        list.void_if(out.is_empty());
        let dtype = list.activation_type(out);
        list.reads_activations(table);
        list.require(first.saturating_add(table.height()) <= words);
        list.reads(ids, DType::U32, ids.len());
        list.writes(out, dtype, ids.len().saturating_mul(table.width()));
        list.writes(totals, DType::F64, total::COUNT);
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
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { dy, ids, first, dtable, .. } = *self;
        list.void_if(dy.is_empty());
        let dtype = list.activation_type(dy);
        list.reads(dy, dtype, ids.len().saturating_mul(dtable.width()));
        list.reads(ids, DType::U32, ids.len());
        list.writes(dtable, DType::F32, dtable.len());
        list.require(first.checked_add(dtable.height()).is_some());
        Work::over([dy]).and(dy.len(), DType::F32)
    }
}
