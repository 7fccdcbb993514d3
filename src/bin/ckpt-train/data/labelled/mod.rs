//! Texts and their classes, from a table or from JSON Lines.
//!
//! Each file is tokenised once into a temporary file. Classes are numbered in the order of their names, so that
//! file holds provisional numbers, which a batch maps to classes as it reads them.

mod classes;
mod encoder;
mod spellings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ckpt_train::{Allocator, Batch, Error, Result};

use self::classes::Seen;
use self::encoder::Encoder;
pub(crate) use self::encoder::EncoderFile;
use super::batch::{self, Arrangement, Grid};
use super::files::input::{Input, STREAM_BYTES};
use super::footprint::{Allowance, Footprint, Need};
use super::labels::{Labels, PAD};
use super::order::RowSet;
use super::reader::{Draw, Opened, Opening, Reader, Task};
use super::splits::Splits;
use super::table::{self, Roles, Sieve, Spool, SpoolWriter, TableFile};
use super::text::TOKENIZER_CODE;
use crate::config::Config;

/// A row's source is its ids, and its target the provisional number of its class.
struct Texts {
    spool: Spool,
    classes: Arc<[u32]>,
}

/// Turns files into spools.
struct Spooler<'a> {
    config: &'a Config,
    /// Absent if the budget has no room for it. Rows are then only measured.
    encoder: Option<Encoder>,
    /// In tokens: what a row is cut to, and the longest so far.
    most: usize,
    longest: usize,
    seen: Seen,
    /// An upper bound on what any one row has taken.
    parsing_bytes: u64,
    allowance: Allowance,
}

impl Spooler<'_> {
    /// `known` says where the classes come from, if this file may add none to them.
    fn spool(&mut self, input: &Input, known: Option<&str>) -> Result<Spool> {
        let file = TableFile::new(input, Roles::Labelled, &self.config.data, self.allowance);
        let mut spool = SpoolWriter::new()?;
        let mut sieve = Sieve::new(&file);
        table::read(&file, &mut |line, [text, label]| {
            let (ids, is_cut) = match &self.encoder {
                Some(encoder) => encoder.encode(text).map_err(|cause| file.fault(line, cause))?,
                // A token for each byte, and the marks at both ends.
                None => (vec![0; self.most.min(text.len() + 2)], false),
            };
            if !sieve.keeps(line, ids.is_empty() || text.trim().is_empty() || label.trim().is_empty(), is_cut)
            {
                return Ok(());
            }
            self.longest = self.longest.max(ids.len());
            let class = self.seen.number(&file, line, label, known)?;
            spool.push([ids, vec![class]])
        })?;
        self.parsing_bytes = self.parsing_bytes.max(file.parsing_bytes.get());

        let spool = spool.finish()?;
        let limit = match self.most < self.config.data.max_length {
            true => format!("the model's {} positions", self.most),
            false => format!("data.max_length = {}", self.most),
        };
        sieve.report(spool.rows(), &limit)?;
        if known.is_none() {
            self.seen.review(self.config, &file, spool.rows())?;
        }
        Ok(spool)
    }
}

pub(super) fn open(Opening { config, inputs, saved, pretrained, allowance, .. }: Opening) -> Result<Opened> {
    let pretrained = pretrained.ok_or_else(|| Error::Model("`labelled` data needs a tokenizer".into()))?;
    let tokenizer = EncoderFile::measure(pretrained, config.data.max_length)?;
    if !tokenizer.reads_text() {
        let cause =
            "`labelled` data needs the model's tokenizer.json or vocab.txt, beside this file or the weights";
        return Err(Error::in_file(&pretrained.path, cause));
    }
    let tokenizer_bytes = tokenizer.peak_bytes();
    let is_read = allowance.admits(tokenizer_bytes) && !saved.as_ref().is_some_and(Labels::is_unread);
    // A plan that leaves the tokenizer no room is refused anyway.
    let rest = if is_read { allowance.less(tokenizer_bytes) } else { allowance };
    let mut spooler = Spooler {
        config,
        most: tokenizer.most,
        longest: 1,
        encoder: is_read.then(|| tokenizer.load()).transpose()?,
        seen: Seen::new(saved.as_ref(), rest),
        parsing_bytes: 0,
        allowance: rest,
    };
    let known = saved.as_ref().filter(|labels| !labels.is_unread()).map(|_| "the checkpoint");
    let train = spooler.spool(&inputs.train, known)?;
    let known = known.or(saved.is_none().then_some("the training data"));
    let validation = inputs.validation.as_ref().map(|input| spooler.spool(input, known)).transpose()?;
    let Spooler { encoder, longest, seen, parsing_bytes, .. } = spooler;
    drop(encoder);
    Allocator::release();

    let (labels, classes) = seen.classes(config, &inputs.train, saved)?;
    let labels = if is_read { labels } else { labels.unread() };
    let footprint = Footprint {
        held: TOKENIZER_CODE + 4 * classes.len().max(labels.sizes()[0]) as u64,
        reading: 4 * (longest as u64 + 1),
        opening: STREAM_BYTES + tokenizer_bytes - TOKENIZER_CODE + parsing_bytes + seen.peak_bytes(),
        named_opening: vec![
            Need::Tokenizer.of(tokenizer_bytes),
            Need::LongRows.of(parsing_bytes),
            Need::ClassNames.of(seen.peak_bytes()),
        ],
        named_reading: Vec::new(),
    };
    let readers = Splits { train, validation }.map(|spool| Texts { spool, classes: classes.clone() });
    Ok(Opened::new(
        readers,
        Task::Labelled { classes: labels.sizes()[0], length: longest },
        labels,
        footprint,
    ))
}

impl Reader for Texts {
    fn rows(&self) -> u64 {
        self.spool.rows()
    }

    fn batch(&self, Draw { rows, .. }: Draw<'_>) -> Result<Batch> {
        let lengths: Vec<usize> = rows.iter().map(|&row| self.length(row)).collect::<Result<_>>()?;
        let mut ids = Grid::new(Arrangement::RowMajor, &lengths, PAD);
        let mut classes = Vec::with_capacity(rows.len());
        for (slot, &row) in rows.iter().enumerate() {
            ids.set_row(slot, self.spool.read(row, 0)?);
            classes.extend(self.spool.read(row, 1)?.map(|number| self.classes[number as usize]));
        }
        batch::labelled(ids, &lengths, classes)
    }

    fn tokens(&self, rows: RowSet) -> Option<u64> {
        Some(self.spool.fold_lengths(rows, u64::saturating_add).ok()?[0])
    }

    fn length(&self, row: u64) -> Result<usize> {
        Ok(self.spool.lengths(row)?[0])
    }
}
