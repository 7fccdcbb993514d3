//! A run's batches, as each of its processes needs them.
//!
//! An image is decoded by the process that trains on it. Ids were made when the data was opened, so every process
//! reads the whole batch's, to pad and count them as one process would, and the trainer takes its rows.

use std::ops::Range;

use ckpt_train::{Batch, Result};

use super::Job;
use crate::data::{Portion, Prefetch, Split};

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
        if self.job.deals_images() { Portion::Own(self.job.processes().share()) } else { Portion::Whole }
    }
}

impl Iterator for Batches<'_> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let Self { job, split, .. } = *self;
        let portion = self.portion();
        let start = || Prefetch::of(job.data.clone(), split, self.numbers.clone(), portion, self.reads_ahead);
        let read = self.ahead.get_or_insert_with(start).next()?;
        let number = self.numbers.next()?;
        let read = job.processes().together(|| read);
        if read.is_ok() || !job.deals_images() {
            return Some(read);
        }
        // An image that is passed over moves every later one up, so each process must find out which those are.
        // The budget has room for one decoder, so the thread stops meanwhile.
        self.ahead = None;
        let portion = Portion::OwnAmongReadable(job.processes().share());
        Some(job.processes().together(|| job.data.batch(split, number, portion)))
    }
}

/// The fingerprint of the whole of the first training batch, though its images may be dealt out.
pub(crate) fn first_fingerprint(job: &Job) -> Result<Vec<Vec<u32>>> {
    if !job.deals_images() {
        return job.data.fingerprint(&job.data.train_batch(0)?);
    }
    let own = Batches::new(job, Split::Train, 0..1, false).next().transpose()?;
    let own = own.map_or(Ok(Vec::new()), |batch| job.data.fingerprint(&batch))?;
    let mut all = Vec::new();
    for rank in 0..job.processes().count() {
        all.extend(job.processes().value_of(rank, own.clone())?);
    }
    Ok(all)
}
