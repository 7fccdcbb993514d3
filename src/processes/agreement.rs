//! What the processes tell each other on the host. Every one makes each call, and alone it gets its own answer.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::collectives::Operation;
use super::group::Subject;
use super::handle::Processes;
use crate::{Bytes, Error, Result};

fn garbled(cause: serde_json::Error) -> Error {
    Error::Input(format!(
        "the processes do not understand each other ({cause}); run the same build in all of them"
    ))
}

impl Processes {
    /// Gives what `work` gives if it succeeds in every process, and else the same error in all.
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.group {
            Some(group) => group.together(work),
            None => work(),
        }
    }

    /// Whether the last failure was this process's own, and not only another's.
    pub(crate) fn failed_here(&self) -> bool {
        self.group.as_ref().is_none_or(|group| group.failed_here.get())
    }

    /// Fails unless every process is about to do the same. Gives the sum of their weights.
    pub(crate) fn vote(&self, subject: Subject, weight: usize) -> Result<usize> {
        let Some(group) = &self.group else { return Ok(weight) };
        group.vote(subject, weight as f64).map(|sum| sum as usize)
    }

    pub(crate) fn sum(&self, values: &mut [f64]) -> Result<()> {
        self.group.as_ref().map_or(Ok(()), |group| group.sum(values))
    }

    /// Each process's figures, by rank.
    pub(crate) fn table<const N: usize>(&self, own: [f64; N]) -> Result<Vec<[f64; N]>> {
        self.group.as_ref().map_or_else(|| Ok(vec![own]), |group| group.table(own))
    }

    /// Whether any process gives `true`.
    pub fn any(&self, own: bool) -> Result<bool> {
        Ok(self.vote(Subject::GoOn, own.into())? > 0)
    }

    /// The least and the most of the processes' sizes.
    fn extremes(&self, own: Bytes) -> Result<[Bytes; 2]> {
        // In halves, which f64 holds exactly.
        let table = self.table([(own.get() >> 32) as f64, f64::from(own.get() as u32)])?;
        let sizes = || table.iter().map(|&[high, low]| Bytes::new((high as u64) << 32 | low as u64));
        Ok([sizes().fold(own, Bytes::min), sizes().fold(own, Bytes::max)])
    }

    pub(crate) fn least(&self, own: Bytes) -> Result<Bytes> {
        self.extremes(own).map(|[least, _]| least)
    }

    /// The largest size that any process gives.
    pub fn most(&self, own: Bytes) -> Result<Bytes> {
        self.extremes(own).map(|[_, most]| most)
    }

    /// Overwrites `bytes` with those of the process `from`.
    pub(crate) fn copy_from(&self, from: usize, bytes: &mut [u8]) -> Result<()> {
        let Some(group) = &self.group else { return Ok(()) };
        group.vote(Subject::CopyOnHost(bytes.len()), 0.0)?;
        group.run(Operation::CopyFrom(from), bytes)
    }

    /// The value that the process `from` gives. It travels as JSON.
    pub fn value_of<T: Serialize + DeserializeOwned>(&self, from: usize, own: T) -> Result<T> {
        let Some(group) = &self.group else { return Ok(own) };
        let json = if self.rank() == from { serde_json::to_vec(&own).map_err(garbled)? } else { Vec::new() };
        group.vote(Subject::CopyOnHost(0), 0.0)?;
        serde_json::from_slice(&group.copy_from(from, json)?).map_err(garbled)
    }

    /// As [`Self::value_of`], from the first.
    pub fn value_of_first<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        self.value_of(0, own)
    }

    /// Fails, and names the difference, unless all have the same `facts`: pairs of a name and a value.
    pub fn agree(&self, facts: &[(String, String)]) -> Result<()> {
        self.together(|| {
            let first = self.value_of_first(facts.to_vec())?;
            match facts.iter().zip(&first).find(|(own, first)| own != first) {
                None if facts.len() == first.len() => Ok(()),
                Some(((name, own), (same_name, first))) if name == same_name => Err(Error::Input(format!(
                    "{name} is {own} here, but {first} in process 0; all need the same settings, data and weights"
                ))),
                _ => Err(Error::Input("its settings have other names than process 0's; run the same build in all".into())),
            }
        })
    }
}
