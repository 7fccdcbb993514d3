//! What the planner knows of a chain. Bytes leave out what is there all step long, such as weights.

use std::ops::Range;

use super::{Action, Way};

/// One way to record a stage.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recording {
    pub way: Way,
    /// Of the forward and the backward together.
    pub nanoseconds: u64,
    /// Held from the forward to the backward, outputs included.
    pub kept: u64,
    /// The forward's peak, `kept` included.
    pub forward_peak: u64,
    /// The backward's peak, `kept` and all gradients included.
    pub backward_peak: u64,
}

/// One block, or several that are scheduled as one.
#[derive(Clone, Debug)]
pub(crate) struct Stage {
    /// Of a forward that keeps nothing but the outputs.
    pub ahead_nanoseconds: u64,
    pub ahead_peak: u64,
    /// Whether its forward gives the same result twice, so that it may run ahead at all.
    pub repeatable: bool,
    pub recordings: Vec<Recording>,
}

impl Stage {
    /// Adds a way that keeps less than those so far, if it saves any memory.
    pub(crate) fn offer(&mut self, new: Recording) {
        let Some(first) = self.recordings.first() else { return self.recordings.push(new) };
        // The first way that offloads is judged beside the one that keeps everything.
        let last =
            self.recordings.iter().rfind(|old| old.way.offloaded == new.way.offloaded).unwrap_or(first);
        if new.kept < last.kept
            || new.forward_peak < last.forward_peak
            || new.backward_peak < last.backward_peak
        {
            // Keeping less is never planned as a gain in time.
            self.recordings.push(Recording { nanoseconds: new.nanoseconds.max(last.nanoseconds + 1), ..new });
        }
    }
}

/// A tensor that one stage makes and later ones read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Carried {
    pub producer: usize,
    pub last_reader: usize,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Costs {
    pub stages: Vec<Stage>,
    pub carried: Vec<Carried>,
    /// For each boundary `i`, what the backwards of stages `i..` leave behind: the gradients of the
    /// boundary's tensors, and of every parameter reached so far. The last entry is zero.
    pub gradients: Vec<u64>,
}

impl Costs {
    /// The time of `actions`, or `None` unless they take every stage forward and backward in a valid order.
    pub(crate) fn time_of(&self, actions: &[Action]) -> Option<u64> {
        let mut rest = actions.iter().copied();
        self.time_through(0..self.stages.len(), &mut rest).filter(|_| rest.next().is_none())
    }

    fn time_through(&self, stages: Range<usize>, actions: &mut dyn Iterator<Item = Action>) -> Option<u64> {
        if stages.is_empty() {
            return Some(0);
        }
        match actions.next()? {
            Action::Record { stage, way } if stage == stages.start => {
                let own = self.stages[stage].recordings.iter().find(|one| one.way == way)?.nanoseconds;
                let later = self.time_through(stage + 1..stages.end, actions)?;
                (actions.next()? == Action::Backward { stage }).then_some(own + later)
            }
            Action::Advance { from, to } if from == stages.start && from < to && to < stages.end => {
                let time = |stage: &Stage| stage.repeatable.then_some(stage.ahead_nanoseconds);
                let ahead = self.stages[from..to].iter().map(time).sum::<Option<u64>>()?;
                Some(
                    ahead
                        + self.time_through(to..stages.end, actions)?
                        + self.time_through(from..to, actions)?,
                )
            }
            _ => None,
        }
    }

    /// [`Self::between`] each two boundaries.
    pub(super) fn all_between(&self) -> Vec<Vec<u64>> {
        let count = self.stages.len();
        let mut table = vec![vec![0; count]; count];
        for tensor in &self.carried {
            for row in &mut table[..=tensor.producer] {
                let spanned = row.iter_mut().take(tensor.last_reader + 1).skip(tensor.producer + 1);
                spanned.for_each(|bytes| *bytes += tensor.bytes);
            }
        }
        table
    }

    /// Of the schedule that keeps everything, which no other beats.
    pub(crate) fn least_nanoseconds(&self) -> u64 {
        self.stages.iter().map(|stage| stage.recordings[0].nanoseconds).sum()
    }

    /// What holding boundary `to` adds to holding boundary `from`.
    ///
    /// A tensor made before `from` that is needed at `to` spans `from` too, so it is already counted.
    pub(super) fn between(&self, from: usize, to: usize) -> u64 {
        let spans = |tensor: &&Carried| (from..to).contains(&tensor.producer) && tensor.last_reader >= to;
        self.carried.iter().filter(spans).map(|tensor| tensor.bytes).sum()
    }
}
