//! Every candidate for a step, each sized only if it could be the fastest.
//!
//! Which candidates there are does not depend on the budget. Each has a *floor*: the time of its micro-batches and its
//! precisions with nothing recomputed, tiled or offloaded. No offer is priced under its floor, so passing over the
//! candidates whose floor has been beaten loses nothing, and more budget never gives a slower plan.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::candidates::{Candidate, FRUGAL_TIME, Home, Offer};
use super::cuts::{Cuts, sizes};
use super::fixed_costs::FixedCosts;
use super::offloading::{Offloading, Resident};
use super::planner::{Planner, no_schedule};
use crate::engine::{Precision, Schedule, Sizer};
use crate::optim::Moments;
use crate::params::Placement;
use crate::solver::Way;
use crate::{Bytes, Result};

/// With this many tiles, a feed-forward part's temporaries are about as large as its input.
const MOST_TILES: usize = 8;

pub(super) struct Search<'a> {
    planner: &'a Planner,
    /// For the whole batch, with everything on the device.
    pub sizer: Sizer<'a>,
    /// Those that offload nothing come first.
    pub homes: Vec<Rc<Home<'a>>>,
    /// Of the state when it is all on the device.
    fixed: FixedCosts<'a>,
    /// The sets of 16-bit regions, those with more f32 first.
    regions: Vec<Vec<Precision>>,
    cuts: Option<Cuts>,
    /// By micro-batch size and region, the nanoseconds of a piece that keeps everything.
    plain: RefCell<BTreeMap<(Option<usize>, usize), u64>>,
    /// The candidates that need the least memory.
    lean: Vec<Rc<Candidate<'a>>>,
}

impl<'a> Search<'a> {
    pub(super) fn new(planner: &'a Planner) -> Result<Self> {
        let settings = &planner.settings;
        let sizer = planner.sizer(planner.probing())?;
        let in_f32 = sizer.empty_schedule(&planner.settings.half_before(&planner.backend, 0));
        let (baseline, _) = sizer.costs(&in_f32, &[Way::PLAIN])?;
        let fixed = FixedCosts::new(planner.surroundings(), &sizer, baseline.least_nanoseconds())?;
        let home = |placement: Placement, offloading| -> Result<Home<'a>> {
            let placed = sizer.varied(None, &placement)?;
            placed.plain_nanoseconds(&in_f32)?;
            Ok(Home { fixed: fixed.placed(&placed)?, offloading, placement })
        };

        let mut homes = Vec::new();
        let divides =
            Moments::can_divide(&settings.optimizer, &settings.model.parameters, settings.processes.count());
        if !(divides && planner.stays_divided) {
            homes.push(Home { fixed: fixed.clone(), offloading: None, placement: Placement::default() });
        }
        if divides {
            let mut divided = home(Placement { is_divided: true, ..Placement::default() }, None)?;
            // So that it is chosen only for its memory, whatever the cost table says.
            divided.fixed.update_nanoseconds =
                divided.fixed.update_nanoseconds.max(fixed.update_nanoseconds + 1);
            homes.push(divided);
        }
        let boundaries = baseline.carried.iter().map(|tensor| tensor.bytes).sum();
        if let Some(all) =
            Offloading::of(settings, Some(boundaries), &planner.backend).filter(|_| !settings.frugal)
        {
            homes.push(home(all.placement(&Resident::default()), Some(all))?);
        }

        let mut search = Self {
            planner,
            homes: homes.into_iter().map(Rc::new).collect(),
            regions: planner.regions(&sizer, &baseline),
            cuts: if planner.may_reorder() { Cuts::new(planner, &sizer)? } else { None },
            fixed,
            sizer,
            plain: RefCell::default(),
            lean: Vec::new(),
        };
        search.lean = search.leanest()?;
        Ok(search)
    }

    /// In each home: the whole batch and its smallest piece, with the most 16-bit blocks and in tiles.
    fn leanest(&self) -> Result<Vec<Rc<Candidate<'a>>>> {
        let narrowest = self.regions.len() - 1;
        let mut all = Vec::new();
        for home in &self.homes {
            for rows in [None].into_iter().chain(self.cuts.as_ref().map(|cuts| Some(cuts.smallest))) {
                all.push(self.candidate(home, self.outline(rows, narrowest, self.tile(rows)))?);
            }
            // With small activations, copies in 16 bits may take more than they save.
            if narrowest > 0 && self.tile(None).is_none() {
                all.push(self.candidate(home, self.outline(None, 0, None))?);
            }
        }
        Ok(all)
    }

    /// The least budget that is met.
    pub(super) fn least(&self) -> Result<Bytes> {
        self.lean.iter().map(|candidate| candidate.least()).min().ok_or_else(no_schedule)
    }

    /// The most tokens in a tile, for pieces of so many `rows`. `None` if tiles would not help.
    fn tile(&self, rows: Option<usize>) -> Option<usize> {
        let settings = &self.planner.settings;
        // A tile finds its random numbers only if each process has a run of the tokens.
        let is_in_order = settings.processes.count() == 1 || settings.model.shard_dimension == Some(0);
        let whole = self.sizer.findings.tokens.get();
        let tokens =
            rows.zip(self.cuts.as_ref()).map_or(whole, |(rows, cuts)| whole.div_ceil(cuts.rows) * rows);
        // Fewer would leave the products waiting for their weights: 512 on the CPU, and 2,048 on a GPU.
        let fewest = (self.planner.backend.tile_elements() >> 12).clamp(1, 2048);
        let count = (tokens / fewest).min(MOST_TILES);
        (count > 1 && is_in_order && self.planner.may_reorder()).then(|| tokens.div_ceil(count))
    }

    fn outline(&self, micro_rows: Option<usize>, region: usize, tile: Option<usize>) -> Schedule {
        Schedule { micro_rows, tile, ..self.sizer.empty_schedule(&self.regions[region]) }
    }

    fn parts(&self, rows: Option<usize>) -> usize {
        rows.zip(self.cuts.as_ref()).map_or(1, |(rows, cuts)| cuts.rows.div_ceil(rows))
    }

    fn candidate(&self, home: &Rc<Home<'a>>, outline: Schedule) -> Result<Rc<Candidate<'a>>> {
        if let Some(known) =
            self.lean.iter().find(|one| Rc::ptr_eq(&one.home, home) && one.outline == outline)
        {
            return Ok(known.clone());
        }
        let parts = self.parts(outline.micro_rows);
        self.with_sizer(outline.micro_rows, &home.placement, |sizer| {
            Candidate::new(home.clone(), sizer, outline.clone(), parts).map(Rc::new)
        })
    }

    /// The candidate in `home` that an earlier run's `schedule` belongs to, if it is allowed now.
    pub(super) fn candidate_of(
        &self,
        home: &Rc<Home<'a>>,
        schedule: &Schedule,
    ) -> Result<Option<Rc<Candidate<'a>>>> {
        let Some(region) = self.regions.iter().position(|region| *region == schedule.precisions) else {
            return Ok(None);
        };
        let Schedule { micro_rows, tile, .. } = *schedule;
        let is_allowed = self.is_exact(micro_rows)? && (tile.is_none() || tile == self.tile(micro_rows));
        is_allowed.then(|| self.candidate(home, self.outline(micro_rows, region, tile))).transpose()
    }

    pub(super) fn with_sizer<T>(
        &self,
        rows: Option<usize>,
        placement: &Placement,
        work: impl FnOnce(&Sizer) -> Result<T>,
    ) -> Result<T> {
        if rows.is_none() && *placement == Placement::default() {
            return work(&self.sizer);
        }
        work(&self.sizer.varied(rows, placement)?)
    }

    fn is_exact(&self, rows: Option<usize>) -> Result<bool> {
        let Some(rows) = rows else { return Ok(true) };
        self.cuts.as_ref().map_or(Ok(false), |cuts| cuts.is_exact(self.planner, &self.sizer, rows))
    }

    fn plain_nanoseconds(&self, rows: Option<usize>, region: usize, placement: &Placement) -> Result<u64> {
        self.with_sizer(rows, placement, |sizer| sizer.plain_nanoseconds(&self.outline(rows, region, None)))
    }

    /// Of a piece with everything on the device.
    fn resident_nanoseconds(&self, rows: Option<usize>, region: usize) -> Result<u64> {
        let known = self.plain.borrow().get(&(rows, region)).copied();
        let time = known.map_or_else(|| self.plain_nanoseconds(rows, region, &Placement::default()), Ok)?;
        self.plain.borrow_mut().insert((rows, region), time);
        Ok(time)
    }

    /// The micro-batch sizes that are worth a try in `home`, the largest first.
    fn sizes(&self, home: &Rc<Home<'a>>) -> Result<Vec<usize>> {
        let Some(cuts) = &self.cuts else { return Ok(Vec::new()) };
        let plain = |rows| self.plain_nanoseconds(rows, self.regions.len() - 1, &home.placement);
        let untiled = [plain(None)?, plain(Some(cuts.smallest))?];
        let mut lean = self.lean.iter().filter(|one| Rc::ptr_eq(&one.home, home));
        let tiled = untiled.map(|time| lean.next().map_or(time, |one| one.costs.least_nanoseconds()));
        Ok(sizes(cuts.rows, cuts.smallest, [untiled, tiled]))
    }

    /// Visits each candidate whose state fits in `budget` and whose floor is under `to_beat`, with that floor.
    /// Those with larger pieces, more f32 and no tiles come first.
    pub(super) fn each(
        &self,
        budget: Bytes,
        to_beat: &Cell<f64>,
        mut visit: impl FnMut(Rc<Candidate<'a>>, f64),
    ) -> Result<()> {
        let narrowest = self.regions.len() - 1;
        let times = (0..=narrowest).map(|region| self.resident_nanoseconds(None, region));
        let times = times.collect::<Result<Vec<_>>>()?;
        // If 16 bits are the fastest too, more f32 gains nothing once the batch is cut or in tiles.
        let widest = if times.iter().all(|&time| time >= times[narrowest]) { narrowest } else { 0 };
        for home in &self.homes {
            if home.fixed.surroundings.overhead + Bytes::new(home.fixed.weights + home.fixed.moments) > budget
            {
                continue;
            }
            // No smaller piece is faster for each row than a larger one.
            let mut lowest = self.fixed.ratio(1, times.iter().copied().min().unwrap_or(0), 0);
            let mut left = vec![None];
            while let Some(rows) = left.pop().filter(|_| lowest < to_beat.get()) {
                if !self.is_exact(rows)? {
                    continue;
                }
                let mut fastest = u64::MAX;
                for region in if rows.is_none() { 0 } else { widest }..=narrowest {
                    let time = self.resident_nanoseconds(rows, region)?;
                    fastest = fastest.min(time);
                    let floor = self.fixed.ratio(self.parts(rows), time, 0).max(lowest);
                    let tiled = self.tile(rows).filter(|_| region >= widest);
                    for tile in [None].into_iter().chain(tiled.map(Some)) {
                        if floor < to_beat.get() {
                            visit(self.candidate(home, self.outline(rows, region, tile))?, floor);
                        }
                    }
                }
                match rows.zip(self.cuts.as_ref()) {
                    Some((rows, cuts)) => {
                        let even = u128::from(fastest) * cuts.rows as u128 / rows as u128;
                        lowest = lowest.max(self.fixed.ratio(1, even.try_into().unwrap_or(u64::MAX), 0));
                    }
                    None if lowest < to_beat.get() => {
                        left.extend(self.sizes(home)?.into_iter().rev().map(Some))
                    }
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// The fastest offer in `budget`. The earlier wins a tie.
    pub(super) fn fastest(&self, budget: Bytes) -> Result<Offer<'a>> {
        let to_beat = Cell::new(f64::INFINITY);
        let mut best = None;
        self.each(budget, &to_beat, |candidate, floor| {
            if candidate.least() > budget || candidate.best_ratio() >= to_beat.get() {
                return;
            }
            // Of two that are priced at their floor, the one that takes more memory is the faster.
            for offer in candidate.offers(budget, floor).into_iter().rev() {
                if offer.ratio < to_beat.get() {
                    to_beat.set(offer.ratio);
                    best = Some(offer);
                }
            }
        })?;
        best.ok_or_else(no_schedule)
    }

    /// With no budget to meet, memory is saved by recomputing alone, unless that is not enough.
    pub(super) fn thriftiest(&self, budget: Bytes) -> Result<Offer<'a>> {
        let by_time = |a: &Offer, b: &Offer| a.ratio.total_cmp(&b.ratio);
        for candidate in &self.lean {
            let offers = || candidate.offers(budget, 0.0).into_iter();
            let thrifty = offers().filter(|offer| candidate.home.is_plain() && offer.ratio <= FRUGAL_TIME);
            let leanest = thrifty.min_by(|a, b| a.need.cmp(&b.need).then(by_time(a, b)));
            if let Some(offer) = leanest.or_else(|| offers().min_by(by_time)) {
                return Ok(offer);
            }
        }
        Err(no_schedule())
    }
}
