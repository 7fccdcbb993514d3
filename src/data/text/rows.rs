//! A text's ids, cut into rows of `max_length`.
//!
//! Each row is an example. For a model that carries its state, the text is read at `batch_size` places at
//! once, so that each row of a batch goes on from the same row of the batch before.

use std::sync::Arc;

use crate::Result;
use crate::config::Config;
use crate::data::input::Store;
use crate::data::reader::{Draw, HostBatch, Reader, Unread};
use crate::models::NO_TARGET;

/// A run of a file's ids, each of which but the first is a target once.
#[derive(Clone)]
pub(super) struct Span {
    /// Absent if the budget had no room to make them.
    pub ids: Option<Arc<Store>>,
    pub first: u64,
    pub targets: u64,
}

impl Span {
    pub(super) fn into_reader(self, config: &Config) -> Arc<dyn Reader> {
        let Self { ids, first, targets } = self;
        let length = config.data.max_length as u64;
        let streams = if config.model.kind.carries_state {
            targets.div_ceil(length).min(config.data.batch_size as u64)
        } else {
            1
        };
        let rows = streams * targets.div_ceil(streams).div_ceil(length);
        match ids {
            Some(ids) => Arc::new(TextRows { ids, first, targets, length, streams, rows }),
            None => Unread::reader(rows),
        }
    }
}

struct TextRows {
    ids: Arc<Store>,
    first: u64,
    targets: u64,
    length: u64,
    /// The even parts that are read side by side.
    streams: u64,
    rows: u64,
}

impl TextRows {
    /// Where a stream starts among the targets.
    fn edge(&self, stream: u64) -> u64 {
        (u128::from(self.targets) * u128::from(stream) / u128::from(self.streams)) as u64
    }

    /// Where a row starts among the targets, and how many it has.
    fn place(&self, row: u64) -> (u64, usize) {
        let stream = row % self.streams;
        let start = self.edge(stream) + row / self.streams * self.length;
        (start, (self.edge(stream + 1) - start).min(self.length) as usize)
    }
}

impl Reader for TextRows {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn batch(&self, Draw { rows, .. }: Draw<'_>) -> Result<HostBatch> {
        let length = rows.iter().map(|&row| self.place(row).1).fold(1, usize::max);
        let mut inputs = vec![0; rows.len() * length];
        let mut targets = vec![NO_TARGET; rows.len() * length];
        for (slot, &row) in rows.iter().enumerate() {
            let (start, count) = self.place(row);
            let mut ids = vec![[0; 4]; count + 1];
            self.ids.read(4 * (self.first + start), ids.as_flattened_mut())?;
            for (at, pair) in (slot * length..).zip(ids.windows(2)) {
                inputs[at] = u32::from_le_bytes(pair[0]);
                targets[at] = u32::from_le_bytes(pair[1]);
            }
        }
        Ok(HostBatch::Text { inputs, targets, rows: rows.len() })
    }
}
