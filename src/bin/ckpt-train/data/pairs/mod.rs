//! Source and target texts, from a table or from JSON Lines.
//!
//! Each file is tokenised once into a temporary file. A token's id depends on how common it turns
//! out to be, so that file holds provisional numbers, which a batch maps to ids as it reads them.

mod numbering;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ckpt_train::{Batch, Result};

use self::numbering::Numbering;
use super::batch::{self, Arrangement, Grid};
use super::files::input::STREAM_BYTES;
use super::footprint::{Footprint, Need};
use super::labels::{END, Labels, PAD};
use super::order::RowSet;
use super::reader::{Draw, Opened, Opening, Reader, Task};
use super::table::{Roles, Spool, SpoolWriter, TableFile};
use crate::config::{Example, limits};

/// A bound on what a text takes while it is read and scored: as bytes, as characters and as sorted n-grams.
pub(crate) const SCORING_BYTES_PER_CHARACTER: u64 = 32;

struct Pairs {
    spool: Spool,
    /// Each row's target as characters. Its ids would not do to judge an answer by: they stop at `data.max_length`,
    /// and have one id for all the tokens that the vocabulary lacks.
    references: Option<Spool>,
    /// For each side, the id of each provisional number.
    ids: Arc<[Vec<u32>; 2]>,
}

pub(super) fn open(Opening { config, inputs, saved, allowance, .. }: Opening) -> Result<Opened> {
    let tokens = match &saved {
        None | Some(Labels::Unread { .. }) => config.data.tokens,
        Some(Labels::Text { tokens, .. }) => *tokens,
        Some(_) => {
            return Err(inputs.train.fault("the checkpoint was trained on bare ids, so it cannot read text"));
        }
    };
    let mut numbering = Numbering::new(tokens, allowance);
    // A saved run's data is read only to judge it.
    let keeps_references = saved.is_some();
    let spools = inputs.as_ref().try_map(|input| {
        let file = TableFile::new(input, Roles::Pair, &config.data, allowance);
        let mut references = keeps_references.then(SpoolWriter::new).transpose()?;
        let spool = numbering.spool(&file, references.as_mut())?;
        Ok((spool, references.map(SpoolWriter::finish).transpose()?))
    })?;

    let labels = saved.map_or_else(|| numbering.vocabularies(config, &spools.train.0), Ok)?;
    let (ids, labels) = match numbering.ids(&labels) {
        Some(ids) => (Arc::new(ids), labels),
        None => (Arc::default(), labels.unread()),
    };

    let longest = |spool: &Spool| spool.fold_lengths(RowSet::All(spool.rows()), u64::max);
    let mut length = config.data.max_length;
    if config.unset.has("data.max_length") {
        // The model has a block for each position, so it gets no more than the rows need.
        length = config.data.kind.usual_length(Example::Pair);
        for (spool, _) in spools.iter() {
            let [source, target] = longest(spool)?;
            length = length.max(source.max(target + 1) as usize);
        }
    }
    let mut scoring = 0;
    for references in spools.iter().flat_map(|(_, references)| references) {
        scoring = scoring.max(SCORING_BYTES_PER_CHARACTER * longest(references)?[1]);
    }
    let id_bytes = 4 * numbering.seen.counts().iter().sum::<u64>();
    let growing = numbering.seen.peak_bytes();
    let footprint = Footprint {
        held: id_bytes,
        reading: 8 * length as u64 + scoring,
        opening: STREAM_BYTES * (1 + u64::from(keeps_references)) + numbering.parsing_bytes + growing,
        named_opening: vec![
            Need::Vocabulary.of(id_bytes + growing),
            Need::LongRows.of(numbering.parsing_bytes),
        ],
        named_reading: vec![Need::Vocabulary.of(id_bytes), Need::LongRows.of(scoring)],
    };
    let readers = spools.map(|(spool, references)| Pairs { spool, references, ids: ids.clone() });
    Ok(Opened::new(readers, Task::new(Example::Pair, labels.sizes(), [length; 2], false), labels, footprint))
}

impl Reader for Pairs {
    fn rows(&self) -> u64 {
        self.spool.rows()
    }

    fn batch(&self, Draw { rows, .. }: Draw<'_>) -> Result<Batch> {
        let grid = |side: usize, end: &[u32]| -> Result<Grid> {
            let lengths = rows.iter().map(|&row| Ok(self.spool.lengths(row)?[side] + end.len()));
            let mut grid = Grid::new(Arrangement::TimeMajor, &lengths.collect::<Result<Vec<_>>>()?, PAD);
            for (slot, &row) in rows.iter().enumerate() {
                let ids = self.spool.read(row, side)?.map(|number| self.ids[side][number as usize]);
                grid.set_row(slot, ids.chain(end.iter().copied()));
            }
            Ok(grid)
        };
        batch::pairs(grid(0, &[])?, grid(1, &[END])?)
    }

    fn reference(&self, row: u64) -> Result<Option<String>> {
        let Some(references) = &self.references else { return Ok(None) };
        Ok(Some(references.read(row, 1)?.filter_map(char::from_u32).collect()))
    }

    fn tokens(&self, rows: RowSet) -> Option<u64> {
        Some(self.spool.fold_lengths(rows, u64::saturating_add).ok()?.iter().sum())
    }

    fn length(&self, row: u64) -> Result<usize> {
        // By the target first, since a step of the decoder costs more than one of the encoder.
        let [source, target] = self.spool.lengths(row)?;
        Ok(target * (limits::SEQUENCE_LENGTH + 1) + source)
    }
}
