//! Loads a tensor whose rows stand for tokens or classes, when the model numbers those otherwise than the file.

use super::entry::Entry;
use super::stored::StoredTensors;
use crate::Result;
use crate::params::Placed;

/// Where each row of some parameters lies in the file.
#[derive(Debug)]
pub struct RowMap {
    /// Those whose first dimension counts the same things.
    pub parameters: &'static [&'static str],
    /// How many rows each has in the file.
    pub stored_rows: usize,
    /// For each of the model's rows: one below `stored_rows`, or [`Self::FRESH`].
    pub origins: Vec<u32>,
}

impl RowMap {
    /// The origin of a row that the file has no values for.
    pub const FRESH: u32 = u32::MAX;

    /// Fills `array` a piece at a time. `fresh` gives the first value of the element with an index.
    pub(super) fn load(
        &self,
        file: &StoredTensors,
        stored: &Entry,
        placed: &Placed,
        fresh: impl Fn(usize) -> f32,
    ) -> Result<()> {
        let width = placed.dims().iter().product::<usize>() / self.origins.len();
        for piece in placed.pieces() {
            let first = piece.start;
            let mut values = Vec::with_capacity(piece.len());
            while values.len() < piece.len() {
                // A piece may start and end inside a row.
                let index = first + values.len();
                let column = index % width;
                let count = (width - column).min(piece.len() - values.len());
                match self.origins[index / width] {
                    Self::FRESH => values.extend((index..index + count).map(&fresh)),
                    row => values.extend(file.values(stored, row as usize * width + column, count)?),
                }
            }
            placed.set_values(first, &values)?;
        }
        Ok(())
    }
}
