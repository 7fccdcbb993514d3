//! A text's ids, cut into rows of `max_length`.
//!
//! Each row is an example. For a model that carries its state, the text is read at `batch_size` places at
//! once, so that each row of a batch goes on from the same row of the batch before.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ckpt_train::models::NO_TARGET;
use ckpt_train::{Batch, Result};

use crate::config::Config;
use crate::data::batch::{self, Arrangement, Grid};
use crate::data::files::input::Store;
use crate::data::order::RowSet;
use crate::data::reader::{Draw, Reader};

/// A run of a file's ids, each of which but the first is a target once.
#[derive(Clone)]
pub(super) struct IdRun {
    /// Empty if the budget had no room to make them.
    pub ids: Arc<Store>,
    pub first: u64,
    pub targets: u64,
}

impl IdRun {
    /// `start` is what the tokenizer begins every text with.
    pub(super) fn into_reader(self, config: &Config, start: Arc<[u32]>) -> TextRows {
        let length = config.data.max_length as u64;
        let most_streams = if config.model.kind.carries_state { config.data.batch_size as u64 } else { 1 };
        let streams = self.targets.div_ceil(length).min(most_streams);
        let arrangement = Arrangement::of(config);
        TextRows { run: self, length, streams, arrangement, start, marks_start: true.into() }
    }
}

pub(super) struct TextRows {
    run: IdRun,
    length: u64,
    /// The even parts that are read side by side.
    streams: u64,
    arrangement: Arrangement,
    start: Arc<[u32]>,
    marks_start: AtomicBool,
}

impl TextRows {
    /// Where a stream starts among the targets.
    fn edge(&self, stream: u64) -> u64 {
        (u128::from(self.run.targets) * u128::from(stream) / u128::from(self.streams)) as u64
    }

    /// Where a row starts among the targets, and how many it has.
    fn place(&self, row: u64) -> (u64, usize) {
        let stream = row % self.streams;
        let start = self.edge(stream) + row / self.streams * self.length;
        (start, (self.edge(stream + 1) - start).min(self.length) as usize)
    }

    /// Makes a row's `ids` begin as every prompt does. The start token stands where the last target of the row
    /// before would, so each token is still a target once.
    fn mark_start(&self, ids: &mut Vec<u32>) {
        if ids.len() > self.start.len() + 1 && !self.start.is_empty() && ids[1..].starts_with(&self.start) {
            // A document begins here, with a start token of its own.
            ids.remove(0);
        }
        let inputs = ids.len() - 1;
        ids[..inputs].iter_mut().zip(&*self.start).for_each(|(id, start)| *id = *start);
    }
}

impl Reader for TextRows {
    fn rows(&self) -> u64 {
        self.streams * self.run.targets.div_ceil(self.streams).div_ceil(self.length)
    }

    fn omit_start_tokens(&self) {
        self.marks_start.store(false, Relaxed);
    }

    fn tokens(&self, _rows: RowSet) -> Option<u64> {
        Some(self.run.targets)
    }

    fn batch(&self, Draw { rows, .. }: Draw<'_>) -> Result<Batch> {
        let lengths: Vec<usize> = rows.iter().map(|&row| self.place(row).1).collect();
        let [mut inputs, mut targets] =
            [0, NO_TARGET].map(|padding| Grid::new(self.arrangement, &lengths, padding));
        for (slot, &row) in rows.iter().enumerate() {
            let (start, count) = self.place(row);
            let mut ids = vec![[0; 4]; count + 1];
            self.run.ids.read(4 * (self.run.first + start), ids.as_flattened_mut())?;
            let mut ids: Vec<u32> = ids.into_iter().map(u32::from_le_bytes).collect();
            let mut marks = 0;
            if self.marks_start.load(Relaxed) {
                self.mark_start(&mut ids);
                marks = self.start.len();
            }
            for (place, pair) in ids.windows(2).enumerate() {
                inputs.set(slot, place, pair[0]);
                targets.set(slot, place, if place + 1 < marks { NO_TARGET } else { pair[1] });
            }
        }
        batch::text(inputs, targets, None)
    }
}
