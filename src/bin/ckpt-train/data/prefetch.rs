//! Makes the next batch on a thread while this one trains.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use ckpt_train::{Batch, Result};

use super::{Data, Portion, Split};

/// The batches of a range of steps, or of validation indices.
///
/// The thread starts on a batch as it hands over the one before. So two exist at most, provided
/// that the caller drops each one before asking for the next.
pub(crate) struct Prefetch {
    data: Arc<Data>,
    split: Split,
    numbers: Range<u64>,
    portion: Portion,
    /// Absent too if the system refused a thread.
    worker: Option<(Receiver<Result<Batch>>, JoinHandle<()>)>,
}

impl Prefetch {
    pub(crate) fn new(data: Arc<Data>, split: Split, numbers: Range<u64>) -> Self {
        Self::of(data, split, numbers, Portion::Whole, true)
    }

    /// Unless it `reads_ahead`, each batch is made when it is asked for, so that only one exists.
    pub(crate) fn of(
        data: Arc<Data>,
        split: Split,
        numbers: Range<u64>,
        portion: Portion,
        reads_ahead: bool,
    ) -> Self {
        if !reads_ahead {
            return Self { data, split, numbers, portion, worker: None };
        }
        // With no capacity, a finished batch waits in the thread's hands rather than in a queue.
        let (sender, receiver) = sync_channel(0);
        let shared = data.clone();
        let ahead = numbers.clone();
        let thread = thread::Builder::new().name("data".into()).spawn(move || {
            for number in ahead {
                if sender.send(shared.batch(split, number, portion)).is_err() {
                    break;
                }
            }
        });
        Self { data, split, numbers, portion, worker: thread.ok().map(|thread| (receiver, thread)) }
    }
}

impl Iterator for Prefetch {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let number = self.numbers.next()?;
        let ready = self.worker.as_ref().and_then(|(receiver, _)| receiver.recv().ok());
        Some(ready.unwrap_or_else(|| self.data.batch(self.split, number, self.portion)))
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        if let Some((receiver, thread)) = self.worker.take() {
            // Hanging up ends the thread at its next hand-over. A panic there has been printed already.
            drop(receiver);
            thread.join().ok();
        }
    }
}
