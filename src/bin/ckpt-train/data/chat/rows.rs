//! Conversations as ids in a temporary file, and packed batches of them.

use ckpt_train::models::NO_TARGET;
use ckpt_train::{Batch, Result};

use super::format::Row;
use super::packing::Packing;
use crate::data::batch::{self, Arrangement, Grid};
use crate::data::order::RowSet;
use crate::data::reader::{Draw, Reader};
use crate::data::table::{Spool, SpoolWriter};

/// Set in a spooled id that is a target. No vocabulary reaches it.
const TARGET: u32 = 1 << 31;

/// Spools a row up to its last target, since nothing after that changes a loss. Gives the number of its inputs.
pub(super) fn push(spool: &mut SpoolWriter, row: &Row) -> Result<usize> {
    let last = row.is_target.iter().rposition(|&is_target| is_target).unwrap_or(0);
    let marked =
        row.ids.iter().zip(&row.is_target).map(|(id, &is_target)| id | if is_target { TARGET } else { 0 });
    spool.push([marked.take(last + 1).collect(), Vec::new()]).map(|()| last)
}

pub(super) struct Conversations {
    pub spool: Spool,
    /// Of a batch's rows, as they were planned for.
    pub widest: usize,
    pub added_tokens: Vec<u32>,
}

impl Reader for Conversations {
    fn rows(&self) -> u64 {
        self.spool.rows()
    }

    fn batch(&self, Draw { rows: wanted, .. }: Draw<'_>) -> Result<Batch> {
        let lengths: Vec<usize> = wanted.iter().map(|&row| self.length(row)).collect::<Result<_>>()?;
        let Packing { rows, width, starts } = Packing::of(&lengths, self.widest);
        let [mut inputs, mut targets, mut sequences] =
            [0, NO_TARGET, 0].map(|padding| Grid::new(Arrangement::Packed, &vec![width; rows], padding));
        for (slot, [row, start]) in starts.into_iter().enumerate() {
            for (place, marked) in (start..).zip(self.spool.read(wanted[slot], 0)?) {
                if place < start + lengths[slot] {
                    inputs.set(row, place, marked & !TARGET);
                    sequences.set(row, place, slot as u32 + 1);
                }
                if marked & TARGET != 0 {
                    targets.set(row, place - 1, marked & !TARGET);
                }
            }
        }
        batch::text(inputs, targets, Some(sequences))
    }

    fn tokens(&self, rows: RowSet) -> Option<u64> {
        Some(self.spool.fold_lengths(rows, u64::saturating_add).ok()?[0])
    }

    fn added_tokens(&self) -> &[u32] {
        &self.added_tokens
    }

    fn length(&self, row: u64) -> Result<usize> {
        Ok(self.spool.lengths(row)?[0] - 1)
    }
}
