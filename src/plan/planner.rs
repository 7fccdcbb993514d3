//! A trainer's settings and its process, as planning sees them.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use super::description::{Plan, Verdict};
use super::fixed_costs::Surroundings;
use super::live_trainers::Others;
use super::settings::Settings;
use crate::engine::{Captured, Precision, Sizer};
use crate::memory::{Gauge, allocator, pinnable};
use crate::ops::Backend;
use crate::optim::Moments;
use crate::params::{Placement, Store};
use crate::solver::Costs;
use crate::tape::{Checks, Probing, Session};
use crate::trace::Trace;
use crate::{Batch, Budget, Bytes, Error, Mode, Result};

/// A trainer's settings, and what has been learnt of its process. It allocates no model and takes no step.
pub(crate) struct Planner {
    pub settings: Settings,
    pub backend: Backend,
    /// All that the budget counts besides arrays.
    pub overhead: Bytes,
    pub budget: Budget,
    pub others: Others,
    /// Whether the optimizer's state has been divided among the processes. It is never made whole again.
    pub stays_divided: bool,
    pub(super) frugal: bool,
    /// See [`Probing::most_held`].
    probes_held: Rc<Cell<Bytes>>,
    silent_since: Rc<Cell<Instant>>,
}

/// All that a budget counts besides arrays, in a program that needs `reserve` of that memory for itself.
/// `known` of what the process holds has been allowed for elsewhere.
fn overhead(gauge: &dyn Gauge, reserve: Bytes, known: Bytes) -> Bytes {
    gauge.refresh();
    let declared = gauge.overhead() + reserve;
    match (gauge.held() - known - declared).get() {
        0 => declared,
        // The program holds more than it said. Coarse steps keep noise from changing the plan.
        excess => declared + Bytes::new(excess.next_multiple_of(16 << 20)) + Bytes::mib(8),
    }
}

pub(super) fn no_schedule() -> Error {
    Error::Model("the model has no schedule".into())
}

impl Planner {
    pub(crate) fn new(mut settings: Settings, backend: Backend) -> Result<Self> {
        let gauge = backend.kernels().gauge();
        if gauge.is_host() && settings.budget != Budget::Free && !allocator::is_installed() {
            return Err(Error::Input(
                "a budget on CPU needs ckpt_train::Allocator as the program's #[global_allocator]".into(),
            ));
        }
        let processes = &settings.processes;
        let own = if gauge.is_host() { settings.reserve } else { Bytes::default() };
        let reserve = own + processes.overhead(gauge.is_host());
        let overhead = if gauge.is_host() && settings.model.parameters.has_modules() {
            overhead(gauge, reserve, Probing::residue()) + Probing::allowance()
        } else {
            overhead(gauge, reserve, Bytes::default())
        };
        let has_graphs = gauge.is_host() && settings.model.captured.is_some();
        let overhead = overhead + if has_graphs { Captured::ALLOWANCE } else { Bytes::default() };
        // Once, since what a run has pinned is no longer free when it plans again.
        settings.offload.host.get_or_insert_with(|| processes.local_part(pinnable()));
        let unnamed = settings.frugal || settings.budget == Budget::Free;
        let frugal = unnamed && matches!(settings.mode, Mode::Checkpoint | Mode::Both);
        let budget = match settings.budget {
            Budget::Free if gauge.is_host() => Budget::Limit(processes.local_part(gauge.free()?)),
            Budget::Free => Budget::Limit(gauge.free()?),
            named => named,
        };
        Ok(Self {
            settings,
            backend,
            overhead,
            budget,
            others: Others::default(),
            stays_divided: false,
            frugal,
            probes_held: Rc::default(),
            silent_since: Rc::new(Cell::new(Instant::now())),
        })
    }

    pub(crate) fn gauge(&self) -> &dyn Gauge {
        self.backend.kernels().gauge()
    }

    /// The lowest of this trainer's budget and the other trainers'.
    fn limit(&self) -> Option<Bytes> {
        let own = if let Budget::Limit(limit) = self.budget { Some(limit) } else { None };
        own.into_iter().chain(self.others.budget).min()
    }

    /// The sets of regions to try, those with more f32 first.
    ///
    /// Each is a leading run of blocks: what an early block keeps is held longest, so that is where
    /// 16 bits save most. Between none and all, they cover a half and four fifths of what is kept.
    pub(super) fn regions(&self, sizer: &Sizer, baseline: &Costs) -> Vec<Vec<Precision>> {
        let kept: Vec<u64> = baseline.stages.iter().map(|stage| stage.recordings[0].kept).collect();
        let covering = |share: f64| {
            let goal = share * kept.iter().sum::<u64>() as f64;
            let mut sum = 0;
            let reaches = |bytes: &u64| {
                sum += bytes;
                sum as f64 >= goal
            };
            kept.iter().position(reaches).map_or(0, |stage| sizer.stages[stage].end)
        };
        let ends = match self.settings.mode {
            Mode::Baseline | Mode::Checkpoint => vec![0],
            Mode::Amp | Mode::Both => vec![usize::MAX],
            Mode::Auto => vec![0, covering(0.5), covering(0.8), usize::MAX],
        };
        let mut regions: Vec<_> =
            ends.into_iter().map(|end| self.settings.half_before(&self.backend, end)).collect();
        regions.dedup();
        regions
    }

    pub(crate) fn probing(&self) -> Probing {
        let links = &self.settings.model.links;
        Probing {
            budget: self.limit(),
            checks: Checks::Nothing,
            trains: true,
            unaudited: (0..links.len()).filter(|&block| !links[block].block.audited).collect(),
            silent_since: (!self.settings.notices.is_silent()).then(|| self.silent_since.clone()),
            most_held: self.probes_held.clone(),
        }
    }

    pub(super) fn sizer(&self, probing: Probing) -> Result<Sizer<'_>> {
        Sizer::new(&self.settings.model, &self.backend, &self.settings.largest, probing)
    }

    /// Whether it may use micro-batches and tiles, which reorder sums.
    pub(super) fn may_reorder(&self) -> bool {
        self.settings.recomputes() && !self.frugal
    }

    /// Checks users' modules, as `plan` will run them.
    pub(crate) fn check_modules(&self, plan: &Plan, checks: Checks) -> Result<()> {
        if !self.settings.model.parameters.has_modules() {
            return Ok(());
        }
        // The whole batch has the rows that the checks need, which a micro-batch may not.
        let probing = Probing { budget: Some(plan.budget()), checks, ..self.probing() };
        self.sizer(probing)?.ahead(&plan.schedule).map(drop)
    }

    /// A store of the model's shapes alone.
    pub(crate) fn sizing_store(&self, placement: &Placement) -> Result<Store> {
        Store::placed(self.settings.model.parameters.clone(), &self.backend.sizer(), placement, None)
    }

    /// The step that `plan` would take on `batch`, with the cost table's times.
    pub(crate) fn foresee(&self, plan: &Plan, batch: &Batch) -> Result<Trace> {
        let stepper = self.settings.stepper(&plan.schedule);
        let store = &self.sizing_store(&plan.placement)?;
        let moments = Moments::new(&self.settings.optimizer, store)?;
        let tracer = stepper.tracer(store.backend(), batch, self.overhead + plan.read_ahead);
        let budget = Some(if plan.fits() { plan.budget() } else { plan.minimum_budget() });
        let mut session = Session::sizing(store, Probing { budget, ..self.probing() })?;
        session.observers.tracer = Some(&tracer);
        moments.rehearse(store, &stepper.gradients(&session, batch)?)?;
        drop(session);
        Ok(tracer.into_inner().finish())
    }

    pub(super) fn surroundings(&self) -> Surroundings<'_> {
        let is_budgeted = self.settings.budget != Budget::Free || self.others.budget.is_some();
        let others = if is_budgeted { self.others } else { Others::default() };
        Surroundings {
            settings: &self.settings,
            gauge: self.gauge(),
            overhead: self.overhead + others.concurrent,
            others_step: others.in_turn,
            probes_held: &self.probes_held,
        }
    }

    /// How the budget stands to the `least` that anything needs.
    pub(super) fn verdict(&self, least: Bytes) -> Verdict {
        // A module's measured cost varies a little, and a minimum that was stated once must be met later.
        let has_modules = self.settings.model.parameters.has_modules();
        let leeway =
            if has_modules { Bytes::mib(1) + Bytes::new(least.get() / 100) } else { Bytes::default() };
        let minimum = (least + leeway).whole_mib();
        let budget = match self.limit() {
            Some(limit) if self.budget != Budget::Minimum || limit < minimum => limit,
            _ => minimum,
        };
        let fits = budget >= least.whole_mib();
        // Nothing is set aside for reading ahead near the least budget, where memory buys most time. It grows with
        // the budget until it is enough, so that more budget never leaves a schedule less.
        let set_aside = (budget - least - Bytes::new(least.get() / 4)).min(self.settings.read_ahead);
        let read_ahead = if set_aside == self.settings.read_ahead { set_aside } else { Bytes::default() };
        let room = if fits { budget - set_aside } else { minimum };
        Verdict { budget, fits, minimum, least, room, read_ahead }
    }
}
