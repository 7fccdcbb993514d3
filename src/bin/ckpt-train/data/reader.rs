//! What each kind of data gives: its task, and readers that make batches of any rows.

use std::sync::Arc;

use ckpt_train::random::Key;
use ckpt_train::{Error, Result};
use serde::{Deserialize, Serialize};

use super::footprint::Footprint;
use super::labels::{Labels, PAD};
use super::order::Rows;
use crate::config::Example;

/// The height and width of images that have no one size of their own.
pub(super) const DEFAULT_IMAGE_SIZE: [usize; 2] = [224, 224];

/// One batch, ready to be copied to a device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum HostBatch {
    /// `pixels` is `[N, H, W, 3]`, not normalised.
    Pixels { pixels: Vec<u8>, labels: Vec<u32>, height: usize, width: usize },
    /// `values` is `[N, 3, H, W]`, to be used as it is.
    Floats { values: Vec<f32>, labels: Vec<u32>, height: usize, width: usize },
    /// `[N, S]` and `[N, T]`, each padded on the right with 0 to its own longest row, at least 1.
    Tokens { source: Vec<u32>, target: Vec<u32>, rows: usize },
    /// `[N, T]` ids and the id after each, which is `NO_TARGET` past a row's end.
    Text { inputs: Vec<u32>, targets: Vec<u32>, rows: usize },
    /// As `Text`, but a row may hold several conversations, which `sequences` numbers from 1. Padding is 0 there.
    Packed { inputs: Vec<u32>, targets: Vec<u32>, sequences: Vec<u32>, rows: usize },
    /// `ids` is `[N, T]`: rows of these `lengths`, padded on the right with 0 to the longest.
    Labelled { ids: Vec<u32>, lengths: Vec<usize>, labels: Vec<u32> },
}

impl HostBatch {
    /// Of each image. `None` for any other examples.
    pub(crate) fn classes(&self) -> Option<&[u32]> {
        match self {
            Self::Pixels { labels, .. } | Self::Floats { labels, .. } => Some(labels),
            _ => None,
        }
    }

    /// Pads rows of the given `lengths`, none of which is 0. `fill` writes row `i`, and gives its class.
    pub(crate) fn labelled(
        lengths: Vec<usize>,
        mut fill: impl FnMut(usize, &mut [u32]) -> Result<u32>,
    ) -> Result<Self> {
        let width = lengths.iter().copied().fold(1, usize::max);
        let mut ids = vec![PAD; lengths.len() * width];
        let mut labels = Vec::with_capacity(lengths.len());
        for (i, row) in ids.chunks_mut(width).enumerate() {
            labels.push(fill(i, &mut row[..lengths[i]])?);
        }
        Ok(Self::Labelled { ids, lengths, labels })
    }

    /// Pads rows of the given source and target lengths. `fill` writes row `i` of both sides.
    pub(super) fn tokens(
        lengths: &[[usize; 2]],
        mut fill: impl FnMut(usize, [&mut [u32]; 2]) -> Result<()>,
    ) -> Result<Self> {
        let rows = lengths.len();
        let widths = [0, 1].map(|side| lengths.iter().map(|row| row[side]).fold(1, usize::max));
        let [mut source, mut target] = widths.map(|width| vec![PAD; rows * width]);
        for (i, &[s, t]) in lengths.iter().enumerate() {
            fill(i, [&mut source[i * widths[0]..][..s], &mut target[i * widths[1]..][..t]])?;
        }
        Ok(Self::Tokens { source, target, rows })
    }
}

/// All that is needed to declare the model and its largest batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Task {
    /// `floats` tells [`HostBatch::Floats`] from [`HostBatch::Pixels`].
    Images { classes: usize, height: usize, width: usize, floats: bool },
    /// The lengths are the longest that there can be, a target's end id included.
    Sequences { source_vocab: usize, target_vocab: usize, source_length: usize, target_length: usize },
    /// A language model's rows, of up to `length` ids.
    Text { vocab: usize, length: usize },
    /// Texts of up to `length` ids, each with a class.
    Labelled { classes: usize, length: usize },
}

impl Task {
    pub(crate) fn example(self) -> Example {
        match self {
            Self::Images { .. } => Example::Image,
            Self::Sequences { .. } => Example::Pair,
            Self::Text { .. } => Example::Text,
            Self::Labelled { .. } => Example::Labelled,
        }
    }

    /// How many source ids and target ids there are; or the classes, twice.
    pub(crate) fn sizes(self) -> [usize; 2] {
        match self {
            Self::Images { classes: size, .. }
            | Self::Labelled { classes: size, .. }
            | Self::Text { vocab: size, .. } => [size; 2],
            Self::Sequences { source_vocab, target_vocab, .. } => [source_vocab, target_vocab],
        }
    }

    /// Of the largest example: an image's height and width, or the lengths of the inputs and the targets.
    pub(crate) fn extents(self) -> [usize; 2] {
        match self {
            Self::Images { height, width, .. } => [height, width],
            Self::Sequences { source_length, target_length, .. } => [source_length, target_length],
            Self::Text { length, .. } | Self::Labelled { length, .. } => [length; 2],
        }
    }

    /// Stands in for this task's labels, with a bound on their memory from the length of their JSON.
    pub(crate) fn unread_labels(self, json_bytes: u64) -> Labels {
        let sizes = self.sizes();
        let are_classes = self.example().has_class();
        let bytes = match self {
            // An alphabet is one string.
            Self::Text { .. } => json_bytes,
            _ => Labels::bytes_for(sizes, are_classes, json_bytes),
        };
        Labels::Unread { sizes, are_classes, bytes }
    }
}

/// One file or folder of examples, in which any row can be read at any time.
pub(super) trait Reader: Send + Sync {
    fn rows(&self) -> u64;

    fn batch(&self, draw: Draw<'_>) -> Result<HostBatch>;

    /// The tokens in its conversations that were added to the vocabulary, such as the markers of turns.
    fn added_tokens(&self) -> &[u32] {
        &[]
    }

    /// What bucketing sorts by.
    fn length(&self, _row: u64) -> Result<usize> {
        Ok(0)
    }

    /// How many there are in `rows`. `None` if they are not known without reading the data again.
    fn tokens(&self, _rows: Rows) -> Option<u64> {
        None
    }

    /// A row's target as its file gave it, if that is text and has been kept.
    fn reference(&self, _row: u64) -> Result<Option<String>> {
        Ok(None)
    }

    /// From now on, rows that are cut from a running text begin with whatever token is there.
    fn omit_start_tokens(&self) {}

    /// Fails if a file that batches come from is no longer what was checked at opening.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }
}

/// Examples that were only counted, since the budget has no room to read them.
pub(super) struct Unread {
    rows: u64,
}

impl Unread {
    pub(super) fn reader(rows: u64) -> Arc<dyn Reader> {
        Arc::new(Self { rows })
    }
}

impl Reader for Unread {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn batch(&self, _draw: Draw<'_>) -> Result<HostBatch> {
        Err(Error::budget("too little memory was free to read the data; free some, or name a budget"))
    }
}

/// The rows that one batch is made of.
pub(super) struct Draw<'a> {
    pub rows: &'a [u64],
    /// Rows to fall back on while unreadable ones leave the batch with fewer than `least`.
    pub spares: &'a mut dyn Iterator<Item = u64>,
    pub least: usize,
    /// This step's own random numbers, in training.
    pub key: Option<Key>,
}

/// What opening one kind of data gives.
pub(super) struct Opened {
    pub train: Arc<dyn Reader>,
    /// Absent too when validation rows are held out of `train`.
    pub validation: Option<Arc<dyn Reader>>,
    pub task: Task,
    pub labels: Labels,
    pub footprint: Footprint,
}
