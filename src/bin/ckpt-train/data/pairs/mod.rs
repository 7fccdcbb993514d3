//! Source and target texts, from a table or from JSON Lines.
//!
//! Each file is tokenised once into a temporary file. A token's id depends on how common it turns
//! out to be, so that file holds provisional numbers, which a batch maps to ids as it reads them.

mod numbering;
mod references;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ckpt_train::{Batch, Result};

use self::numbering::Numbering;
pub(crate) use self::references::SCORING_BYTES_PER_CHARACTER;
use self::references::{ReferenceWriter, References};
use super::batch::{self, Arrangement, Grid};
use super::files::input::{Inputs, STREAM_BYTES};
use super::footprint::{Allowance, Footprint, Need};
use super::labels::{END, Labels, PAD};
use super::order::Rows;
use super::reader::{Draw, Opened, Reader, Task, Unread};
use super::table::{Roles, Spool, TableFile};
use crate::config::{Config, Example, limits};

struct Pairs {
    spool: Spool,
    references: Option<References>,
    /// For each side, the id of each provisional number.
    ids: Arc<[Vec<u32>; 2]>,
}

pub(super) fn open(
    config: &Config,
    inputs: &Inputs,
    saved: Option<Labels>,
    allowance: Allowance,
) -> Result<Opened> {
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
    let mut longest_reference = 0;
    let mut spool = |input| -> Result<_> {
        let file = TableFile::open(input, Roles::Pair, &config.data, allowance)?;
        let mut references = keeps_references.then(ReferenceWriter::new).transpose()?;
        let spool = numbering.spool(&file, references.as_mut())?;
        longest_reference = longest_reference.max(references.as_ref().map_or(0, |kept| kept.longest));
        Ok((spool, references.map(ReferenceWriter::finish).transpose()?))
    };
    let train = spool(&inputs.train)?;
    let validation = inputs.validation.as_ref().map(spool).transpose()?;

    let mut labels = saved.map_or_else(|| numbering.vocabularies(config, &train.0), Ok)?;
    let ids = numbering.ids(&labels).map(Arc::new);
    if ids.is_none() {
        labels = Labels::Unread { sizes: labels.sizes(), are_classes: false, bytes: labels.bytes() };
    }

    let [source_vocab, target_vocab] = labels.sizes();
    let mut length = config.data.max_length;
    if config.unset.has("data.max_length") {
        // The model has a block for each position, so it gets no more than the rows need.
        length = config.data.kind.usual_length(Example::Pair);
        for (spool, _) in std::iter::once(&train).chain(&validation) {
            let [source, target] = spool.extent(Rows::All(spool.rows()))?.longest;
            length = length.max(source).max(target + 1);
        }
    }
    let id_bytes = 4 * numbering.seen.counts().iter().sum::<u64>();
    let growing = numbering.seen.peak_bytes();
    let scoring = SCORING_BYTES_PER_CHARACTER * longest_reference;
    let footprint = Footprint {
        held: inputs.embedded_bytes() + id_bytes,
        reading: 8 * length as u64 + scoring,
        opening: STREAM_BYTES * (1 + u64::from(keeps_references)) + numbering.parsing_bytes + growing,
        named_opening: vec![
            Need::Vocabulary.of(id_bytes + growing),
            Need::LongRows.of(numbering.parsing_bytes),
        ],
        named_reading: vec![Need::Vocabulary.of(id_bytes), Need::LongRows.of(scoring)],
    };
    let reader = |(spool, references): (Spool, _)| match &ids {
        Some(ids) => Arc::new(Pairs { spool, references, ids: ids.clone() }),
        None => Unread::reader(spool.rows()),
    };
    Ok(Opened {
        train: reader(train),
        validation: validation.map(reader),
        task: Task::Sequences { source_vocab, target_vocab, source_length: length, target_length: length },
        labels,
        footprint,
    })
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
        self.references.as_ref().map(|references| references.get(row)).transpose()
    }

    fn tokens(&self, rows: Rows) -> Option<u64> {
        self.spool.extent(rows).ok().map(|extent| extent.total.iter().sum())
    }

    fn length(&self, row: u64) -> Result<usize> {
        // By the target first, since a step of the decoder costs more than one of the encoder.
        let [source, target] = self.spool.lengths(row)?;
        Ok(target * (limits::SEQUENCE_LENGTH + 1) + source)
    }
}
