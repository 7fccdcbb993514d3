//! Rows of two runs of numbers, a source and a target, in a temporary file. Its index is in another, so
//! memory does not grow with the rows.

use std::ops::Range;

use ckpt_train::Result;

use crate::data::files::input::{Scratch, Store};
use crate::data::order::RowSet;

/// Writes each row's source then target as u32s, and to the index the u64 offset of each one's end.
pub(in crate::data) struct SpoolWriter {
    tokens: Scratch,
    index: Scratch,
}

impl SpoolWriter {
    pub(crate) fn new() -> Result<Self> {
        let mut index = Scratch::new()?;
        index.write(&0_u64.to_le_bytes())?;
        Ok(Self { tokens: Scratch::new()?, index })
    }

    pub(crate) fn push(&mut self, sides: [impl IntoIterator<Item = u32>; 2]) -> Result<()> {
        for side in sides {
            side.into_iter().try_for_each(|number| self.tokens.write(&number.to_le_bytes()))?;
            self.index.write(&self.tokens.len.to_le_bytes())?;
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<Spool> {
        Ok(Spool { tokens: self.tokens.finish()?, index: self.index.finish()? })
    }
}

pub(in crate::data) struct Spool {
    tokens: Store,
    index: Store,
}

impl Spool {
    pub(crate) fn rows(&self) -> u64 {
        self.index.len / 16
    }

    /// Where a row's source starts, where its target starts, and where it ends.
    fn bounds(&self, row: u64) -> Result<[u64; 3]> {
        let mut bytes = [[0; 8]; 3];
        self.index.read(16 * row, bytes.as_flattened_mut())?;
        Ok(bytes.map(u64::from_le_bytes))
    }

    /// Of the source and the target, in tokens.
    pub(crate) fn lengths(&self, row: u64) -> Result<[usize; 2]> {
        let [start, middle, end] = self.bounds(row)?;
        Ok([middle - start, end - middle].map(|bytes| bytes as usize / 4))
    }

    /// The numbers of a row's source, if `side` is 0, or of its target.
    pub(crate) fn read(&self, row: u64, side: usize) -> Result<impl Iterator<Item = u32>> {
        let bounds = self.bounds(row)?;
        let mut numbers = vec![[0; 4]; (bounds[side + 1] - bounds[side]) as usize / 4];
        self.tokens.read(bounds[side], numbers.as_flattened_mut())?;
        Ok(numbers.into_iter().map(u32::from_le_bytes))
    }

    /// Calls `visit` with the side, and its bytes in the file, for both sides of each of `rows`.
    fn for_each_side(
        &self,
        rows: RowSet,
        mut visit: impl FnMut(usize, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        // Two system calls a row would take longer than tokenising did.
        let mut index = Window::new(&self.index);
        for row in (0..rows.len()).map(|place| rows.get(place)) {
            let mut bound = |place: u64| index.get(16 * row + 8 * place).map(u64::from_le_bytes);
            let [start, middle, end] = [bound(0)?, bound(1)?, bound(2)?];
            visit(0, start..middle)?;
            visit(1, middle..end)?;
        }
        Ok(())
    }

    /// Joins the lengths of `rows`, a side at a time: into their sum, say, or the longest.
    pub(crate) fn fold_lengths(&self, rows: RowSet, join: fn(u64, u64) -> u64) -> Result<[u64; 2]> {
        let mut joined = [0; 2];
        self.for_each_side(rows, |side, bytes| {
            joined[side] = join(joined[side], (bytes.end - bytes.start) / 4);
            Ok(())
        })?;
        Ok(joined)
    }

    /// Calls `visit` with the side and the number of every token in `rows`.
    pub(crate) fn for_each_token(&self, rows: RowSet, mut visit: impl FnMut(usize, u32)) -> Result<()> {
        let mut tokens = Window::new(&self.tokens);
        self.for_each_side(rows, |side, bytes| {
            bytes
                .step_by(4)
                .try_for_each(|at| tokens.get(at).map(|number| visit(side, u32::from_le_bytes(number))))
        })
    }
}

/// A buffer over a store that is read from front to back.
struct Window<'a> {
    store: &'a Store,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    fn new(store: &'a Store) -> Self {
        Self { store, start: 0, bytes: Vec::new() }
    }

    /// `offset` never falls from one call to the next.
    fn get<const N: usize>(&mut self, offset: u64) -> Result<[u8; N]> {
        if offset + N as u64 > self.start + self.bytes.len() as u64 {
            self.start = offset;
            self.bytes.resize((self.store.len - offset).min(32 << 10) as usize, 0);
            self.store.read(offset, &mut self.bytes)?;
        }
        let at = (offset - self.start) as usize;
        Ok(std::array::from_fn(|i| self.bytes[at + i]))
    }
}
