//! Seeded random batches at full size, for measuring.

use std::sync::Arc;

use ckpt_train::Result;
use ckpt_train::random::Key;

use super::footprint::Footprint;
use super::labels::{Labels, UNKNOWN};
use super::reader::{DEFAULT_IMAGE_SIZE, Draw, HostBatch, Opened, Reader, Task};
use crate::config::{Config, Example, Pretrained};

const BATCHES_PER_EPOCH: u64 = 10;

struct Synthetic {
    key: Key,
    rows: u64,
    task: Task,
    /// Of the texts that have a class.
    vocab: usize,
}

pub(super) fn open(config: &Config, saved: Option<Labels>, pretrained: Option<&Pretrained>) -> Opened {
    let Config { model, data, .. } = config;
    let example = model.kind.example;
    let labels = saved.unwrap_or(match example {
        Example::Image | Example::Labelled => {
            let count = model.classes.or(pretrained.map(Pretrained::classes)).unwrap_or(1000);
            Labels::Classes { count, names: vec![] }
        }
        Example::Pair => Labels::Ids { vocab: model.vocab.unwrap_or(30_000) },
        Example::Text => Labels::Ids { vocab: model.vocab.unwrap_or(256) },
    });
    let length = data.max_length;
    let task = match example {
        Example::Image => {
            let [height, width] = data.image_size.unwrap_or(DEFAULT_IMAGE_SIZE);
            Task::Images { classes: labels.sizes()[0], height, width, floats: false }
        }
        Example::Pair => {
            let [source_vocab, target_vocab] = labels.sizes();
            Task::Sequences { source_vocab, target_vocab, source_length: length, target_length: length }
        }
        Example::Text => Task::Text { vocab: labels.sizes()[0], length },
        Example::Labelled => {
            let length = pretrained.map_or(length, |model| length.min(model.positions()));
            Task::Labelled { classes: labels.sizes()[0], length }
        }
    };
    let vocab = pretrained.and_then(Pretrained::vocab).unwrap_or(1);
    let part = |name, batches: u64| -> Arc<dyn Reader> {
        let key = Key::new(config.seed).named("synthetic").named(name);
        Arc::new(Synthetic { key, rows: batches * data.batch_size as u64, task, vocab })
    };
    let share = data.validation_fraction.unwrap_or(0.0);
    let validation = Some(part("validation", (share * BATCHES_PER_EPOCH as f64).ceil() as u64));
    Opened {
        train: part("train", BATCHES_PER_EPOCH),
        validation,
        task,
        labels,
        footprint: Footprint::default(),
    }
}

impl Reader for Synthetic {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn batch(&self, Draw { rows, .. }: Draw<'_>) -> Result<HostBatch> {
        match self.task {
            Task::Images { classes, height, width, .. } => {
                let mut pixels = vec![0; rows.len() * height * width * 3];
                for (image, &row) in pixels.chunks_exact_mut(height * width * 3).zip(rows) {
                    let key = self.key.child(row);
                    // Whole words apart from the rest, so that the loop is quick enough to feed a GPU.
                    let (words, rest) = image.as_chunks_mut::<8>();
                    rest.copy_from_slice(&key.bits(words.len() as u64).to_le_bytes()[..rest.len()]);
                    for (word, index) in words.iter_mut().zip(0..) {
                        *word = key.bits(index).to_le_bytes();
                    }
                }
                let key = self.key.named("labels");
                let labels = rows.iter().map(|&row| key.below(row, classes as u64) as u32).collect();
                Ok(HostBatch::Pixels { pixels, labels, height, width })
            }
            Task::Labelled { classes, length } => {
                HostBatch::labelled(vec![length; rows.len()], |slot, ids| {
                    let key = self.key.child(rows[slot]);
                    for (id, index) in ids.iter_mut().zip(0..) {
                        *id = key.below(index, self.vocab as u64) as u32;
                    }
                    Ok(self.key.named("labels").below(rows[slot], classes as u64) as u32)
                })
            }
            Task::Text { vocab, length } => {
                let from = |first: u64| {
                    let ids = |&row: &u64| {
                        (first..)
                            .take(length)
                            .map(move |at| self.key.child(row).below(at, vocab as u64) as u32)
                    };
                    rows.iter().flat_map(ids).collect()
                };
                Ok(HostBatch::Text { inputs: from(0), targets: from(1), rows: rows.len() })
            }
            Task::Sequences { source_vocab, target_vocab, source_length, target_length } => {
                HostBatch::tokens(&vec![[source_length, target_length]; rows.len()], |slot, sides| {
                    for (side, (ids, vocab)) in (0..).zip(sides.into_iter().zip([source_vocab, target_vocab]))
                    {
                        let key = self.key.child(rows[slot]).child(side);
                        let choices = (vocab as u64).saturating_sub(UNKNOWN.into());
                        for (id, index) in ids.iter_mut().zip(0..) {
                            *id = UNKNOWN + key.below(index, choices) as u32;
                        }
                    }
                    Ok(())
                })
            }
        }
    }
}
