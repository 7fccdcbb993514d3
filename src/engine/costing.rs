//! What each stage takes, in the solver's terms.

use std::collections::HashMap;
use std::ops::Range;

use super::execution::Liberties;
use super::traffic::{StageTraffic, add_traffic};
use super::{Execution, Footprint, Precision, Schedule, Sizer};
use crate::Result;
use crate::ops::transfer::Traffic;
use crate::solver::{Action, Again, Carried, Costs, Recording, Stage, Way};
use crate::tape::Constraint;

/// One stage, recorded and taken back.
struct Trial {
    recording: Recording,
    /// What its backward leaves behind.
    left: u64,
    traffic: Vec<(usize, Traffic)>,
}

fn one_ahead(from: usize) -> Action {
    Action::Advance { from, to: from + 1 }
}

impl Sizer<'_> {
    /// The tensors that cross boundaries, and what running each stage ahead takes.
    pub(crate) fn ahead(&self, schedule: &Schedule) -> Result<(Costs, Vec<StageTraffic>)> {
        let mut carried = Vec::<Carried>::new();
        let mut by_serial = HashMap::new();
        let mut producer = 0;
        let mut remembered = 0;
        let count = self.stages.len();
        let newest_old = self.backend.count(0).serial;
        let footprints = self.observe(schedule, (0..count).map(one_ahead), |run, action| {
            run.act(action)?;
            remembered = run.remembered();
            // By buffer, not by name: an output may be a view of an input, or of another output.
            for (array, reader) in run.newest_values().filter(|value| value.0.allocation().0 > newest_old) {
                let (serial, bytes) = array.allocation();
                let last_reader = self.stages.partition_point(|blocks| blocks.end <= reader);
                let index = *by_serial.entry(serial).or_insert_with(|| {
                    carried.push(Carried { producer, last_reader, bytes });
                    carried.len() - 1
                });
                carried[index].last_reader = carried[index].last_reader.max(last_reader);
            }
            producer += 1;
            Ok(())
        })?;
        let stage = |(f, blocks): (&Footprint, &Range<usize>)| Stage {
            repeatable: !self.forbids(Constraint::Unrepeatable, blocks.clone()),
            ahead_nanoseconds: f.nanoseconds,
            ahead_peak: f.peak - f.before,
            recordings: Vec::new(),
            again: None,
        };
        let stages = footprints.iter().zip(&self.stages).map(stage).collect();
        let traffic =
            |f: Footprint| StageTraffic { ahead: f.traffic.into_iter().collect(), recorded: Vec::new() };
        Ok((
            Costs { stages, carried, gradients: vec![0; count + 1], remembered },
            footprints.into_iter().map(traffic).collect(),
        ))
    }

    /// What each stage takes, ahead and in each of `ways`.
    pub(crate) fn costs(&self, precisions: &[Precision], ways: &[Way]) -> Result<(Costs, Vec<StageTraffic>)> {
        let schedule = self.empty_schedule(precisions);
        let (mut costs, mut traffic) = self.ahead(&schedule)?;
        // Only a stage that remembers something takes less when it runs again.
        let occasions_differ = costs.remembered > 0;
        if occasions_differ {
            self.ahead_again(&schedule, &mut costs)?;
        }
        for &way in ways {
            let read = |run: &mut Execution, action| run.act_with(action, Liberties::default());
            let first = self.trials(&schedule, way, |run, action| {
                let outcome = read(run, action);
                run.forget();
                outcome
            })?;
            let repeat = occasions_differ.then(|| self.trials(&schedule, way, read)).transpose()?;
            let last = occasions_differ.then(|| self.trials(&schedule, way, |run, action| run.act(action)));
            let last = last.transpose()?;
            for (stage, own) in first.iter().enumerate() {
                let all = [None, repeat.as_ref(), last.as_ref()]
                    .map(|trials| trials.map_or(own, |all| &all[stage]));
                costs.gradients[stage] =
                    all.iter().map(|one| one.left).fold(costs.gradients[stage], u64::max);
                if !(way.offloaded && self.forbids(Constraint::KeptOnDevice, self.stages[stage].clone())) {
                    traffic[stage].recorded.push((way, own.traffic.clone()));
                    costs.stages[stage].offer(all.map(|one| one.recording));
                }
            }
        }
        Ok((costs, traffic))
    }

    /// Gives each stage its [`Again`], with no recordings yet.
    fn ahead_again(&self, schedule: &Schedule, costs: &mut Costs) -> Result<()> {
        let count = self.stages.len();
        let again = |overwrites_inputs| {
            let mut actions_taken = 0;
            let twice = (0..count).chain(0..count).map(one_ahead);
            let mut footprints = self.observe(schedule, twice, |run, action| {
                actions_taken += 1;
                let overwrites_inputs = overwrites_inputs && actions_taken > count;
                run.act_with(action, Liberties { overwrites_inputs, skips_outputs: false })
            })?;
            Ok::<_, crate::Error>(footprints.split_off(count))
        };
        let holding = again(false)?;
        let overwriting = again(true)?;
        for (index, stage) in costs.stages.iter_mut().enumerate() {
            // A view of an older tensor may be one of a boundary, which is not its to overwrite.
            let is_fresh = |tensor: &&Carried| tensor.producer + 1 == index && tensor.last_reader == index;
            let fresh: u64 = costs.carried.iter().filter(is_fresh).map(|tensor| tensor.bytes).sum();
            let [ahead_peak, overwriting_peak] =
                [&holding, &overwriting].map(|all| all[index].peak - all[index].before);
            stage.again = Some(Again {
                ahead_nanoseconds: holding[index].nanoseconds,
                ahead_peak,
                overwriting_peak: overwriting_peak.max(ahead_peak.saturating_sub(fresh)),
                recordings: Vec::new(),
            });
        }
        Ok(())
    }

    /// Records each stage in this `way`, and takes it back.
    ///
    /// The budget covers planning too, and even a tape of shapes takes memory. So this keeps every
    /// boundary and records one stage at a time, rather than the whole chain.
    fn trials(
        &self,
        schedule: &Schedule,
        way: Way,
        carry_out: impl FnMut(&mut Execution, Action) -> Result<()>,
    ) -> Result<Vec<Trial>> {
        let count = self.stages.len();
        let back =
            (0..count).rev().flat_map(|stage| [Action::Record { stage, way }, Action::Backward { stage }]);
        let footprints = self.observe(schedule, (0..count - 1).map(one_ahead).chain(back), carry_out)?;
        // What the boundaries up to a stage's take, with no gradient yet.
        let base = |stage: usize| footprints[stage].before;
        let trial = |(stage, [forward, backward]): (usize, &[Footprint; 2])| {
            let mut traffic = forward.traffic.clone();
            add_traffic(&mut traffic, backward.traffic.clone(), 1);
            let recording = Recording {
                way,
                nanoseconds: forward.nanoseconds + backward.nanoseconds,
                kept: forward.after.saturating_sub(forward.before),
                forward_peak: forward.peak - forward.before,
                backward_peak: backward.peak - base(stage),
            };
            let left = backward.after.saturating_sub(base(stage.saturating_sub(1)));
            Trial { recording, left, traffic: traffic.into_iter().collect() }
        };
        Ok(footprints[count - 1..].as_chunks().0.iter().rev().enumerate().map(trial).collect())
    }
}
