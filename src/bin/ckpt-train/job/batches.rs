//! A run's batches, as each of its processes needs them.
//!
//! An image is decoded by the process that trains on it. Ids were made when the data was opened, so every process
//! reads the whole batch's, to pad and count them as one process would, and the trainer takes its rows.

use std::ops::Range;

use ckpt_train::{Batch, Result};

use super::Job;
use crate::data::{HostBatch, Portion, Prefetch, Split};

/// Every process must ask for each batch. They all get it, or all the same error.
pub(crate) struct Batches<'a> {
    job: &'a Job,
    split: Split,
    numbers: Range<u64>,
    reads_ahead: bool,
    /// Started when it is first needed.
    ahead: Option<Prefetch>,
}

impl<'a> Batches<'a> {
    pub(crate) fn new(job: &'a Job, split: Split, numbers: Range<u64>, reads_ahead: bool) -> Self {
        Self { job, split, numbers, reads_ahead, ahead: None }
    }

    fn portion(&self) -> Portion {
        if self.job.deals_images() { Portion::Own(self.job.processes.share()) } else { Portion::Whole }
    }

    fn next_on_host(&mut self) -> Option<Result<HostBatch>> {
        let Self { job, split, .. } = *self;
        let portion = self.portion();
        let start = || Prefetch::of(job.data.clone(), split, self.numbers.clone(), portion, self.reads_ahead);
        let read = self.ahead.get_or_insert_with(start).next()?;
        let number = self.numbers.next()?;
        let read = job.processes.together(|| read);
        if read.is_ok() || !job.deals_images() {
            return Some(read);
        }
        // An image that is passed over moves every later one up, so each process must find out which those are.
        // The budget has room for one decoder, so the thread stops meanwhile.
        self.ahead = None;
        let portion = Portion::OwnAmongReadable(job.processes.share());
        Some(job.processes.together(|| job.data.batch(split, number, portion)))
    }
}

impl Iterator for Batches<'_> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let job = self.job;
        Some(self.next_on_host()?.and_then(|host| match host.classes() {
            _ if !job.deals_images() => job.batch(host),
            Some([]) => Ok(Batch::new([]).dealt()),
            _ => job.batch(host).map(Batch::dealt),
        }))
    }
}

/// The whole of the first training batch. Of images that are dealt out, it has only the classes.
pub(crate) fn first_batch(job: &Job) -> Result<HostBatch> {
    if !job.deals_images() {
        return job.data.train_batch(0);
    }
    let own = Batches::new(job, Split::Train, 0..1, false).next_on_host().transpose()?;
    let classes = own.as_ref().and_then(HostBatch::classes).unwrap_or_default();
    let mut labels = Vec::new();
    for rank in 0..job.processes.count() {
        labels.extend(job.processes.value_of(rank, classes.to_vec())?);
    }
    Ok(HostBatch::Pixels { pixels: Vec::new(), labels, height: 0, width: 0 })
}
