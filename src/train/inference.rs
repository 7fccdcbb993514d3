//! Forward passes over saved weights, with no gradients and no optimizer, inside a budget of their own.

use std::rc::Rc;

use candle_core::{DType, Device, Tensor};

use super::guard::Guard;
use super::offloading::{Leave, Offload, Offloading, Resident};
use super::planner::{overhead, overhead_beside};
use super::refusal::{HostUse, OPENING, Part, Refusal};
use super::tuning::{Base, Initial, Tuning};
use crate::autograd::{Checks, Guesses, Placement, Probing, Session, Store};
use crate::checkpoint::Weights;
use crate::engine::{Execution, Owners, Precision, Schedule};
use crate::ops::transfer::{Traffic, check_folder};
use crate::ops::{Array, Backend};
use crate::random::Key;
use crate::{Batch, Budget, Bytes, Error, Metrics, Model, Parameters, Result};

/// A model, and the largest batch that it will be given.
pub(crate) struct ForwardPass {
    model: Model,
    largest: Batch,
    layout: Schedule,
}

impl ForwardPass {
    /// All in f32.
    pub(crate) fn new(model: Model, largest: Batch) -> Self {
        let precisions = vec![Precision::F32; model.links.len()];
        let layout = Schedule { precisions, stages: Vec::new(), actions: Vec::new(), micro_rows: None };
        Self { model, largest, layout }
    }

    /// In the precisions and the micro-batches of `trained`, if that is a schedule of this model.
    pub(crate) fn like(mut self, trained: Option<Schedule>) -> Self {
        if let Some(trained) = trained.filter(|trained| trained.precisions.len() == self.model.links.len()) {
            self.layout.precisions = trained.precisions;
            self.layout.micro_rows = trained.micro_rows.filter(|&rows| rows > 0);
        }
        self
    }

    /// The model's outputs. The session's totals get the loss.
    fn run<'a>(&'a self, session: &'a Session<'a>, batch: &Batch) -> Result<Vec<Array>> {
        let backend = session.backend;
        let mut outputs = Vec::new();
        session.means.replace(batch.means(self.model.row_dimension));
        for (index, piece) in
            batch.pieces(self.model.row_dimension, self.layout.micro_rows)?.iter().enumerate()
        {
            session.first_row.set(index * self.layout.micro_rows.unwrap_or(0));
            session.piece_rows.set(piece.rows_or_one(self.model.row_dimension));
            session.piece_count.set(piece.share_of(batch, self.model.row_dimension));
            outputs.extend(
                Execution::new(&self.model, &self.layout, session, piece.arrays(backend)?).outputs()?,
            );
        }
        Ok(outputs)
    }
}

/// Where passes run, and in how much.
pub(crate) struct Limits<'a> {
    pub device: &'a Device,
    pub budget: Budget,
    pub offload: Leave,
    /// What the rest of the program holds meanwhile.
    pub reserve: Bytes,
    /// What reading the input has taken, and what to call the parts of that and of `reserve`.
    pub host: HostUse,
    /// What the user can do to make the passes smaller.
    pub remedy: Option<&'a str>,
}

/// Weights on a device, and the passes that were planned over them.
pub(crate) struct Inference {
    backend: Backend,
    store: Store,
    passes: Vec<ForwardPass>,
    pub budget: Bytes,
    pub predicted_peak: Bytes,
    pub notices: Vec<String>,
}

/// Checks a file against the parameters, but those that an adapter supplies. With no file, the base
/// stays as it is.
type Fit<'a> = &'a dyn Fn(&Parameters, &[&str]) -> Result<Option<Weights>>;

/// Where a prediction's weights come from, and how they are held.
pub(crate) struct Loading<'a> {
    pub tuning: Tuning,
    /// What `fit` gives becomes its base.
    pub initial: Initial,
    pub seed: u64,
    fit: Fit<'a>,
}

impl<'a> Loading<'a> {
    pub(crate) fn new(tuning: Tuning, fit: Fit<'a>) -> Self {
        Self { tuning, initial: Initial::default(), seed: 0, fit }
    }
}

/// What some passes take under one placement.
struct Need {
    weights: Bytes,
    /// With the weights.
    peak: Bytes,
    /// Of the last pass, which is the one that generating a text repeats.
    traffic: Owners,
}

impl Need {
    fn of(
        passes: &[ForwardPass],
        parameters: &Rc<Parameters>,
        backend: &Backend,
        placement: &Placement,
        probing: &Probing,
    ) -> Result<Self> {
        let sizer = backend.sizer();
        let store = Store::placed(parameters.clone(), &sizer, placement, None)?;
        let mut need =
            Self { weights: Bytes::new(sizer.live()), peak: Bytes::default(), traffic: Owners::new() };
        for pass in passes {
            // Micro-batches are copied out of a batch, which stays.
            let _whole = pass.layout.micro_rows.map(|_| pass.largest.arrays(&sizer)).transpose()?;
            let session = Session::new(&sizer, &store, 0.0, Key::new(0))?;
            let session = Session { probing: Some(probing.clone()), ..session };
            let (_, peak, _) = sizer.watch(|| pass.run(&session, &pass.largest))?;
            need.peak = need.peak.max(Bytes::new(peak));
            need.traffic = store.transfers.take_traffic();
        }
        Ok(need)
    }
}

impl Inference {
    /// All `passes` declare the same parameters. A budget that is too small is refused before they are loaded.
    pub(crate) fn load(loading: Loading, mut passes: Vec<ForwardPass>, limits: &Limits) -> Result<Self> {
        let Loading { mut tuning, mut initial, seed, fit } = loading;
        let backend = Backend::tuned(limits.device)?;
        let mut parameters = passes[0].model.parameters.clone();
        let supplied: Vec<&str> = initial.adapter.iter().flat_map(|adapter| adapter.names()).collect();
        if let Some(weights) = fit(&parameters, &supplied)? {
            initial.base = Base::Weights(Rc::new(weights));
        }
        let notices = tuning.apply(Rc::make_mut(&mut parameters), &initial, false)?;
        let gauge = backend.kernels().gauge();
        if !gauge.is_host() && backend.kernels().best_half() != DType::BF16 {
            // This GPU is older than the one that trained.
            let precisions = passes.iter_mut().flat_map(|pass| &mut pass.layout.precisions);
            precisions.filter(|one| **one == Precision::Bf16).for_each(|one| *one = Precision::F32);
        }

        let mut overhead = overhead(gauge, limits.reserve);
        if parameters.has_modules() {
            // A module with nothing to train is measured without its gradients.
            Rc::make_mut(&mut parameters).freeze_all();
            if gauge.is_host() {
                overhead = overhead_beside(gauge, limits.reserve, Probing::residue()) + Probing::allowance();
            }
        }
        let limit = if let Budget::Limit(limit) = limits.budget { Some(limit) } else { None };
        let probing = Probing { budget: limit, checks: Checks::Result, ..Probing::default() };
        let need = |placement: &Placement| Need::of(&passes, &parameters, &backend, placement, &probing);
        let resident = need(&Placement::default())?;
        let offloading = Offloading::of(&parameters, None, &limits.offload, &backend);
        let away = offloading.as_ref().map(|all| need(&all.placement(&Resident::default()))).transpose()?;
        let least = away.as_ref().filter(|away| away.peak < resident.peak).unwrap_or(&resident);
        let opening =
            if gauge.is_host() { gauge.overhead() + limits.host.opening_bytes } else { Bytes::default() };
        let is_probed = gauge.is_host() && parameters.has_modules();
        let probed =
            if is_probed { overhead + probing.most_held.get() + Probing::MARGIN } else { Bytes::default() };
        let least_budget = opening.max(probed).max(overhead + least.peak);
        // A module's measured cost varies a little, and a minimum that was stated once must be met later.
        let leeway =
            if is_probed { Bytes::mib(1) + Bytes::new(least_budget.get() / 100) } else { Bytes::default() };
        let minimum = (least_budget + leeway).whole_mib();
        let budget = match limits.budget {
            Budget::Limit(limit) => limit,
            Budget::Free => gauge.free()?,
            _ => minimum,
        };
        if budget < least_budget.whole_mib() {
            let mut parts = vec![
                Part::new("weights", least.weights),
                Part::new("activations", least.peak - least.weights),
            ];
            if gauge.is_host() {
                parts.extend(&limits.host.running);
            }
            let remedies = limits.remedy.into_iter().collect();
            let mut refusal = Refusal { budget, minimum, moment: "a forward pass", parts, remedies };
            if probed == least_budget {
                refusal.moment = "measuring a module";
                refusal.parts = vec![Part::new("the module at a small batch", probed - overhead)];
            } else if opening.whole_mib() > (overhead + least.peak).whole_mib() {
                refusal.moment = OPENING;
                refusal.parts.clone_from(&limits.host.opening);
            }
            return Err(refusal.into());
        }

        let placement = match offloading.filter(|_| overhead + resident.peak > budget) {
            Some(all) => all.placement(&all.resident(&least.traffic, (budget - overhead - least.peak).get())),
            None => Placement::default(),
        };
        let peak = if placement.offloads { need(&placement)?.peak } else { resident.peak };
        let predicted_peak = opening.max(probed).max(overhead + peak);
        let offload = Offload::new(&parameters, None, &placement, Bytes::default(), Traffic::default());
        let folder = limits.offload.folder.clone().filter(|_| offload.disk_bytes.get() > 0);
        folder.as_deref().map_or(Ok(()), check_folder)?;
        offload.check_room(&limits.offload)?;

        gauge.settle(predicted_peak, budget)?;
        let store = Store::placed(parameters, &backend, &placement, folder)?;
        let frozen = initial.load(&store, Key::new(seed).named("weights"), |_| true)?;
        initial.check_frozen(&frozen)?;
        backend.guard(Guard::can_measure(&backend).then_some(budget));
        Ok(Self { backend, store, passes, budget, predicted_peak, notices })
    }

    #[cfg(feature = "cli")]
    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    /// The most that has been held so far, in the budget's terms.
    pub(crate) fn peak(&self) -> Bytes {
        self.backend.kernels().gauge().peak()
    }

    /// What the pass with this index returns for `batch`, and its loss and accuracy if it has any.
    pub(crate) fn run(&self, pass: usize, batch: &Batch) -> Result<(Vec<Tensor>, Metrics)> {
        self.run_guessing(pass, batch, None)
    }

    /// As [`Self::run`], and gives `guesses` the likeliest class of each target that it scores.
    pub(crate) fn run_guessing(
        &self,
        pass: usize,
        batch: &Batch,
        guesses: Option<&Guesses>,
    ) -> Result<(Vec<Tensor>, Metrics)> {
        let pass = &self.passes[pass];
        batch.check_within(&pass.largest, &pass.model.inputs)?;
        let budget = Guard::can_measure(&self.backend).then_some(self.budget);
        let session = Session::new(&self.backend, &self.store, 0.0, Key::new(0));
        let outcome = session.and_then(|session| {
            let session = Session { budget, guesses, ..session };
            Ok((pass.run(&session, batch)?, session.read_totals()?))
        });
        let (outputs, (totals, count)) =
            outcome.map_err(|error| match (error, self.backend.take_evidence().1) {
                (Error::OutOfMemory(cause), Some(_)) => Error::Budget(format!("{cause}; raise the budget")),
                (other, _) => other,
            })?;
        let metrics = Metrics::from_totals(&totals, count)?;
        Ok((outputs.iter().map(Array::tensor).collect::<Result<_>>()?, metrics))
    }
}
