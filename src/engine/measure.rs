//! Costs, from running the model's own code on shapes alone.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::cut::Uses;
use super::traffic::{Owners, StageTraffic, add_traffic};
use super::{Batch, Execution, Model, Precision, Schedule};
use crate::Result;
use crate::autograd::{Constraint, Placement, Probing, Session, Store};
use crate::ops::{Array, Backend};
use crate::plan::{Action, Carried, Costs, Recording, Stage, Way};
use crate::random::Key;

/// The solver is cubic in the stages, so a longer chain's blocks are grouped.
const MOST_STAGES: usize = 64;

/// What an action did to the meter. Bytes leave out what was live before the step began.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    pub before: u64,
    pub peak: u64,
    pub after: u64,
    /// The parameters' gradients, which `before` includes.
    pub gradients: u64,
    pub nanoseconds: u64,
    pub traffic: Owners,
}

/// A model and its largest batch, with no memory behind them.
pub(crate) struct Sizer<'a> {
    model: &'a Model,
    pub backend: Backend,
    pub store: Store,
    largest: &'a Batch,
    inputs: Vec<Array>,
    pub stages: Vec<Range<usize>>,
    /// With micro-batches, every gradient is there all step long.
    pub micro_rows: Option<usize>,
    most_ids: Option<usize>,
    probing: Probing,
    /// Of the blocks that have run so far.
    constraints: RefCell<BTreeSet<(usize, Constraint)>>,
}

impl<'a> Sizer<'a> {
    pub(crate) fn new(
        model: &'a Model,
        backend: &Backend,
        largest: &'a Batch,
        micro_rows: Option<usize>,
        placement: &Placement,
        probing: Probing,
    ) -> Result<Self> {
        let backend = backend.sizer();
        let count = model.links.len();
        let store = Store::placed(model.parameters.clone(), &backend, placement, None)?;
        let inputs = largest.pieces(model.row_dimension, micro_rows)?[0].arrays(&backend)?;
        if model.keeps_gradients(micro_rows) {
            fill_gradients(&store)?;
        }
        let stages = (0..count).map(|i| i..i + 1).collect();
        let constraints = RefCell::default();
        let most_ids = largest.most_ids(model.keeps_gradients(micro_rows));
        let mut sizer = Self {
            model,
            backend,
            store,
            largest,
            inputs,
            stages,
            micro_rows,
            most_ids,
            probing,
            constraints,
        };

        // Leading blocks with no backward, a frozen trunk say, make one stage, which keeps only its last outputs.
        let idle = sizer.with_run(&sizer.layout(&vec![Precision::F32; count]), |mut run| {
            for stage in 0..count {
                run.act(Action::Record { stage, way: Way::PLAIN })?;
                if !run.recorded_nothing() {
                    return Ok(stage);
                }
            }
            Err(crate::Error::Model("no block has a loss or a parameter to train".into()))
        })?;
        let groups = (count - idle).min(MOST_STAGES - 1);
        let edge = |group| idle + (count - idle) * group / groups;
        sizer.stages = (idle > 0)
            .then_some(0..idle)
            .into_iter()
            .chain((0..groups).map(|g| edge(g)..edge(g + 1)))
            .collect();
        Ok(sizer)
    }

    /// The same model and batch under another `placement`.
    pub(crate) fn placed(&self, placement: &Placement) -> Result<Self> {
        Self::new(self.model, &self.backend, self.largest, self.micro_rows, placement, self.probing.clone())
    }

    pub(crate) fn batch_bytes(&self) -> u64 {
        self.inputs.iter().map(|input| input.allocation().1).sum()
    }

    /// The gradients that no schedule frees.
    pub(crate) fn lasting_gradient_bytes(&self) -> u64 {
        if self.model.keeps_gradients(self.micro_rows) { self.store.gradient_bytes() } else { 0 }
    }

    pub(crate) fn forbids(&self, constraint: Constraint, mut blocks: Range<usize>) -> bool {
        blocks.any(|block| self.constraints.borrow().contains(&(block, constraint)))
    }

    /// A schedule with no actions yet.
    pub(crate) fn layout(&self, precisions: &[Precision]) -> Schedule {
        Schedule {
            precisions: precisions.to_vec(),
            stages: self.stages.clone(),
            actions: Vec::new(),
            micro_rows: self.micro_rows,
        }
    }

    /// Drops what the last run left, and gives the bytes that are live at the start of a step.
    fn reset(&self) -> Result<u64> {
        if !self.model.keeps_gradients(self.micro_rows) {
            self.store.drop_gradients();
        } else if self.micro_rows.is_none() {
            // Sizing the update takes them from this store.
            fill_gradients(&self.store)?;
        }
        self.store.transfers.take_traffic();
        Ok(self.backend.live())
    }

    fn session(&self) -> Result<Session<'_>> {
        Ok(Session {
            probing: Some(self.probing.clone()),
            most_ids: self.most_ids.into(),
            ..Session::new(&self.backend, &self.store, 1.0, Key::new(0))?
        })
    }

    /// What a forward in f32 does with its batch, which has this many `rows`.
    pub(crate) fn uses(&self, rows: usize) -> Result<Uses> {
        let session = Session { uses: Some(RefCell::default()), ..self.session()? };
        let layout = self.layout(&vec![Precision::F32; self.model.links.len()]);
        let everything = Action::Advance { from: 0, to: self.stages.len() };
        Execution::new(self.model, &layout, &session, self.inputs.clone()).act(everything)?;
        Ok(Uses { rows, all: session.uses.unwrap_or_default().take() })
    }

    fn with_run<T>(&self, schedule: &Schedule, work: impl FnOnce(Execution) -> Result<T>) -> Result<T> {
        let session = self.session()?;
        let result = work(Execution::new(self.model, schedule, &session, self.inputs.clone()));
        self.constraints.borrow_mut().append(&mut session.constraints.take());
        result
    }

    /// Runs `actions`, and calls `inspect` after each. The parameters' gradients stay in the store.
    fn observe(
        &self,
        schedule: &Schedule,
        actions: impl IntoIterator<Item = Action>,
        mut inspect: impl FnMut(&Execution),
    ) -> Result<Vec<Footprint>> {
        let base = self.reset()?;
        self.with_run(schedule, |mut run| {
            let observe = |action| {
                let before = self.backend.live() - base;
                let gradients = self.store.gradient_bytes() - self.lasting_gradient_bytes();
                let ((), peak, nanoseconds) = self.backend.watch(|| run.act(action))?;
                inspect(&run);
                Ok(Footprint {
                    before,
                    peak: peak - base,
                    after: self.backend.live() - base,
                    gradients,
                    nanoseconds,
                    traffic: self.store.transfers.take_traffic(),
                })
            };
            actions.into_iter().map(observe).collect()
        })
    }

    /// Each action of a whole schedule, exactly as the real step will take it.
    pub(crate) fn replay(&self, schedule: &Schedule) -> Result<Vec<Footprint>> {
        self.observe(schedule, schedule.actions.iter().copied(), |_| {})
    }

    pub(crate) fn evaluation_peak(&self, schedule: &Schedule) -> Result<u64> {
        let base = self.reset()?;
        Ok(self.with_run(schedule, |run| self.backend.watch(|| run.evaluate()))?.1 - base)
    }

    /// The tensors that cross boundaries, and what running each stage ahead takes.
    pub(crate) fn ahead(&self, layout: &Schedule) -> Result<(Costs, Vec<StageTraffic>)> {
        let mut carried = Vec::<Carried>::new();
        let mut by_serial = HashMap::new();
        let mut producer = 0;
        let count = self.stages.len();
        let newest_old = self.backend.count(0).serial;
        let footprints = self.observe(layout, (0..count).map(one_ahead), |run| {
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
        })?;
        let stage = |(f, blocks): (&Footprint, &Range<usize>)| Stage {
            repeatable: !self.forbids(Constraint::Unrepeatable, blocks.clone()),
            ahead_nanoseconds: f.nanoseconds,
            ahead_peak: f.peak - f.before,
            recordings: Vec::new(),
        };
        let stages = footprints.iter().zip(&self.stages).map(stage).collect();
        let traffic =
            |f: Footprint| StageTraffic { ahead: f.traffic.into_iter().collect(), recorded: Vec::new() };
        Ok((
            Costs { stages, carried, gradients: vec![0; count + 1] },
            footprints.into_iter().map(traffic).collect(),
        ))
    }

    /// What each stage takes, ahead and in each of `ways`.
    ///
    /// The budget covers planning too, and even a tape of shapes takes memory. So this keeps every
    /// boundary and records one stage at a time, rather than the whole chain.
    pub(crate) fn costs(&self, precisions: &[Precision], ways: &[Way]) -> Result<(Costs, Vec<StageTraffic>)> {
        let layout = self.layout(precisions);
        let count = self.stages.len();
        let (mut costs, mut traffic) = self.ahead(&layout)?;
        for &way in ways {
            let back = (0..count)
                .rev()
                .flat_map(|stage| [Action::Record { stage, way }, Action::Backward { stage }]);
            let footprints = self.observe(&layout, (0..count - 1).map(one_ahead).chain(back), |_| {})?;
            // What the boundaries up to a stage's take, with no gradient yet.
            let base = |stage: usize| footprints[stage].before;
            for (stage, [forward, backward]) in footprints[count - 1..].as_chunks().0.iter().rev().enumerate()
            {
                let left = backward.after.saturating_sub(base(stage.saturating_sub(1)));
                costs.gradients[stage] = costs.gradients[stage].max(left);
                if way.offloaded && self.forbids(Constraint::KeptOnDevice, self.stages[stage].clone()) {
                    continue;
                }
                let mut both = forward.traffic.clone();
                add_traffic(&mut both, backward.traffic.clone(), 1);
                traffic[stage].recorded.push((way, both.into_iter().collect()));
                costs.stages[stage].offer(Recording {
                    way,
                    nanoseconds: forward.nanoseconds + backward.nanoseconds,
                    kept: forward.after - forward.before,
                    forward_peak: forward.peak - forward.before,
                    backward_peak: backward.peak - base(stage),
                });
            }
        }
        Ok((costs, traffic))
    }
}

/// As an earlier batch leaves them.
fn fill_gradients(store: &Store) -> Result<()> {
    store.parameters.iter().try_for_each(|(parameter, _)| store.gradient(parameter).map(drop))?;
    store.close_gradients()
}

fn one_ahead(from: usize) -> Action {
    Action::Advance { from, to: from + 1 }
}
