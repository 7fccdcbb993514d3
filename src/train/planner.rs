//! Chooses precisions and a schedule together, for a mode and a budget.

use candle_core::DType;

use super::survey::{Fixed, Offer, Survey};
use super::{Plan, TrainerBuilder};
use crate::autograd::{Constraint, Probing};
use crate::engine::{Precision, Sizer};
use crate::memory::{Gauge, allocator};
use crate::ops::Backend;
use crate::plan::{Costs, Keep};
use crate::{Budget, Bytes, Error, Half, Mode, Result};

/// The share of all memory that a smaller micro-batch must save.
const WORTHWHILE: f64 = 0.02;
/// The most that `checkpoint` and `both` spend, as a multiple of the baseline's time, on memory no budget asked for.
const FRUGAL_TIME: f64 = 1.5;

/// A trainer's settings, and what has been learnt of its process.
pub(super) struct Planner {
    pub settings: TrainerBuilder,
    pub backend: Backend,
    /// All that the budget counts besides arrays.
    pub overhead: Bytes,
    pub budget: Budget,
    frugal: bool,
}

/// All that a budget counts besides arrays, in a program that says it needs `reserve` of host memory.
pub(super) fn overhead(gauge: &dyn Gauge, reserve: Bytes) -> Bytes {
    gauge.refresh();
    let declared = gauge.overhead() + if gauge.is_host() { reserve } else { Bytes::default() };
    match (gauge.held() - declared).get() {
        0 => declared,
        // The program holds more than it said. Coarse steps keep noise from changing the plan.
        excess => declared + Bytes::new(excess.next_multiple_of(16 << 20)) + Bytes::mib(8),
    }
}

impl Planner {
    pub(super) fn new(settings: TrainerBuilder, backend: Backend) -> Result<Self> {
        let gauge = backend.kernels().gauge();
        if gauge.is_host() && settings.budget != Budget::Free && !allocator::is_installed() {
            return Err(Error::Input(
                "a budget on CPU needs ckpt_train::Allocator as the program's #[global_allocator]".into(),
            ));
        }
        let overhead = overhead(gauge, settings.reserve);
        let unnamed = settings.frugal || settings.budget == Budget::Free;
        let frugal = unnamed && matches!(settings.mode, Mode::Checkpoint | Mode::Both);
        let budget =
            if settings.budget == Budget::Free { Budget::Limit(gauge.free()?) } else { settings.budget };
        Ok(Self { settings, backend, overhead, budget, frugal })
    }

    pub(super) fn gauge(&self) -> &dyn Gauge {
        self.backend.kernels().gauge()
    }

    pub(super) fn recomputes(&self) -> bool {
        !matches!(self.settings.mode, Mode::Baseline | Mode::Amp)
    }

    /// Every eligible block before `end` in 16 bits.
    fn half_before(&self, end: usize) -> Vec<Precision> {
        let half = match (self.settings.half, self.backend.kernels().best_half()) {
            (Half::Bf16, _) | (Half::Auto, DType::BF16) => Precision::Bf16,
            _ => Precision::F16,
        };
        let links = self.settings.model.links.iter().enumerate();
        links
            .map(|(index, link)| if index < end && !link.block.f32_only { half } else { Precision::F32 })
            .collect()
    }

    /// The sets of regions to try, those with more f32 first.
    ///
    /// Each is a leading run of blocks: what an early block keeps is held longest, so that is where
    /// 16 bits save most. Between none and all, they cover a half and four fifths of what is kept.
    fn regions(&self, sizer: &Sizer, baseline: &Costs) -> Vec<Vec<Precision>> {
        let kept: Vec<u64> = baseline.stages.iter().map(|stage| stage.recordings[0].kept).collect();
        let covering = |share: f64| {
            let (goal, mut sum) = (share * kept.iter().sum::<u64>() as f64, 0);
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
        let mut regions: Vec<_> = ends.into_iter().map(|end| self.half_before(end)).collect();
        regions.dedup();
        regions
    }

    fn sizer(&self, micro_rows: Option<usize>, probing: Probing) -> Result<Sizer<'_>> {
        Sizer::new(&self.settings.model, &self.backend, &self.settings.largest, micro_rows, probing)
    }

    /// Checks the gradients of users' modules, as `plan` will run them.
    pub(super) fn audit(&self, plan: &Plan) -> Result<()> {
        let sizer =
            self.sizer(plan.schedule.micro_rows, Probing { budget: Some(plan.budget()), audits: true })?;
        sizer.ahead(&plan.schedule).map(drop)
    }

    pub(super) fn probing(&self) -> Probing {
        Probing {
            budget: if let Budget::Limit(limit) = self.budget { Some(limit) } else { None },
            audits: false,
        }
    }

    /// The whole batch, and then ever smaller micro-batches for as long as they are exact and help.
    pub(super) fn surveys(&self) -> Result<Vec<Survey<'_>>> {
        let (model, largest) = (&self.settings.model, &self.settings.largest);
        let probing = self.probing();
        let sizer = self.sizer(None, probing)?;
        let baseline = sizer.costs(&self.half_before(0), &[Keep::All])?;
        let (regions, fixed) = (self.regions(&sizer, &baseline), Fixed::new(self, &sizer, &baseline)?);
        let exact = !sizer.forbids(Constraint::WholeBatch, 0..model.links.len());
        let rows = model.row_dimension.map(|dimension| largest.rows(dimension)).transpose()?;
        let rows = rows.filter(|_| exact && self.recomputes() && !self.frugal).unwrap_or(1);

        let mut surveys = vec![Survey::new(sizer, fixed, &regions, 1)?];
        let mut micro_rows = rows;
        while micro_rows > 1 {
            // Longer strides after the first two keep planning quick for a large batch.
            micro_rows = micro_rows.div_ceil(if surveys.len() < 3 { 2 } else { 4 });
            // By now every block that may be in 16 bits is.
            let (sizer, narrowest) = (self.sizer(Some(micro_rows), probing)?, &regions[regions.len() - 1..]);
            let survey = Survey::new(sizer, fixed, narrowest, rows.div_ceil(micro_rows))?;
            let [before, after] =
                [&surveys[surveys.len() - 1], &survey].map(|survey| survey.least().get() as f64);
            // The first cut may cost more than it saves, since all gradients then stay.
            if after > (1.0 - WORTHWHILE) * before && (surveys.len() > 1 || micro_rows <= rows / 4) {
                break;
            }
            surveys.push(survey);
        }
        Ok(surveys)
    }

    /// Micro-batches are the last resort: they compete only with recomputation that costs much time.
    pub(super) fn offers<'a>(surveys: &'a [Survey<'a>]) -> Vec<Offer<'a>> {
        let admitted = |offer: &Offer| {
            offer.survey.parts == 1 || offer.ratio > FRUGAL_TIME || offer.need == offer.survey.least()
        };
        surveys.iter().flat_map(Survey::offers).filter(admitted).collect()
    }

    pub(super) fn plan(&self) -> Result<Plan> {
        let surveys = self.surveys()?;
        let offers = Self::offers(&surveys);
        let nothing = || Error::Model("the model has no schedule".into());
        let least = offers.iter().map(|offer| offer.need).min().ok_or_else(nothing)?;
        let minimum = least.whole_mib();
        let budget = if let Budget::Limit(limit) = self.budget { limit } else { minimum };

        // A plan that does not fit is shown as it would be at the minimum.
        let fitting = offers.iter().filter(|offer| offer.need <= budget.max(minimum));
        let thrifty = fitting.clone().filter(|offer| self.frugal && offer.ratio <= FRUGAL_TIME);
        let by_time = |a: &&Offer, b: &&Offer| a.ratio.total_cmp(&b.ratio);
        let best = (thrifty.min_by(|a, b| a.need.cmp(&b.need).then(by_time(a, b))))
            .or_else(|| fitting.min_by(by_time))
            .ok_or_else(nothing)?;

        let saved =
            surveys.iter().find_map(|survey| survey.plan(self.settings.schedule.clone()?, budget, least));
        match saved.transpose()? {
            Some(plan) if plan.predicted_peak() <= budget => Ok(plan),
            _ => {
                let schedule = best.schedule(&best.solver()).ok_or_else(nothing)?;
                best.survey.plan(schedule, budget, least).ok_or_else(nothing)?
            }
        }
    }
}
