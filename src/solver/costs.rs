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
    /// `None` if a forward takes the same on every [`Occasion`].
    pub again: Option<Again>,
}

/// When a stage's forward runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// Before any backward.
    First,
    /// After it has run ahead. Batch statistics are known by then.
    Repeat,
    /// The same, just before its own backward, so that nothing reads its outputs.
    Last,
}

/// What a stage takes after it has run ahead.
#[derive(Clone, Debug)]
pub(crate) struct Again {
    pub ahead_nanoseconds: u64,
    pub ahead_peak: u64,
    /// The same peak, where it may overwrite what the stage before it has just made.
    pub overwriting_peak: u64,
    /// For [`Occasion::Repeat`] and [`Occasion::Last`], in the order of the stage's own.
    pub recordings: Vec<[Recording; 2]>,
}

impl Stage {
    /// The recording with this `index`.
    pub(super) fn recording(&self, index: usize, occasion: Occasion) -> Recording {
        match (&self.again, occasion) {
            (Some(again), Occasion::Repeat) => again.recordings[index][0],
            (Some(again), Occasion::Last) => again.recordings[index][1],
            _ => self.recordings[index],
        }
    }

    /// The time and the peak of running ahead. It `follows` the stage before it, or starts from a boundary that is held.
    pub(super) fn ahead(&self, occasion: Occasion, follows: bool) -> (u64, u64) {
        match self.again.as_ref().filter(|_| occasion != Occasion::First) {
            Some(again) if follows => (again.ahead_nanoseconds, again.overwriting_peak),
            Some(again) => (again.ahead_nanoseconds, again.ahead_peak),
            None => (self.ahead_nanoseconds, self.ahead_peak),
        }
    }

    /// Adds a way that keeps less than those so far, if it saves any memory. It is given for each [`Occasion`].
    pub(crate) fn offer(&mut self, [first, repeat, last]: [Recording; 3]) {
        let Some(least_time) = self.least_time_of(first) else { return };
        let added = least_time.saturating_sub(first.nanoseconds);
        let slowed = |one: Recording| Recording { nanoseconds: one.nanoseconds + added, ..one };
        self.recordings.push(slowed(first));
        if let Some(again) = &mut self.again {
            again.recordings.push([repeat, last].map(slowed));
        }
    }

    /// Keeping less is never planned as a gain in time. `None` if `new` saves nothing.
    fn least_time_of(&self, new: Recording) -> Option<u64> {
        let Some(first) = self.recordings.first() else { return Some(0) };
        // The first way that offloads is judged beside the one that keeps everything.
        let last =
            self.recordings.iter().rfind(|old| old.way.offloaded == new.way.offloaded).unwrap_or(first);
        let saves = new.kept < last.kept
            || new.forward_peak < last.forward_peak
            || new.backward_peak < last.backward_peak;
        saves.then_some(last.nanoseconds + 1)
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
    /// The most that running ahead leaves for the repeats, which no other figure need include.
    pub remembered: u64,
}

impl Costs {
    /// Of the forward of stage `s`, when the next backward is that of `t`.
    pub(super) fn occasion(&self, s: usize, t: usize) -> Occasion {
        match t + 1 == self.stages.len() {
            true => Occasion::First,
            false if s == t => Occasion::Last,
            false => Occasion::Repeat,
        }
    }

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
                let index = self.stages[stage].recordings.iter().position(|one| one.way == way)?;
                let own =
                    self.stages[stage].recording(index, self.occasion(stage, stages.end - 1)).nanoseconds;
                let later = self.time_through(stage + 1..stages.end, actions)?;
                (actions.next()? == Action::Backward { stage }).then_some(own + later)
            }
            Action::Advance { from, to } if from == stages.start && from < to && to < stages.end => {
                let occasion = self.occasion(from, stages.end - 1);
                let time = |stage: &Stage| stage.repeatable.then_some(stage.ahead(occasion, false).0);
                let ahead = self.stages[from..to].iter().map(time).sum::<Option<u64>>()?;
                let later = self.time_through(to..stages.end, actions)?;
                let earlier = self.time_through(from..to, actions)?;
                Some(ahead + later + earlier)
            }
            _ => None,
        }
    }

    /// What holding boundary `to` adds to holding boundary `from`, at `[from][to]`.
    ///
    /// A tensor made before `from` that is needed at `to` spans `from` too, so it is already counted.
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
}
