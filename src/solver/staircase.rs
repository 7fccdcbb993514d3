//! The dynamic programme of Rotor (Beaumont, Eyraud-Dubois, Herrmann, Joly and Shilova), with
//! several ways to record each stage, and tensors that span stages.
//!
//! For each run of stages `s..=t` it finds the least time to get from boundary `s` and the gradients
//! at `t + 1` to the gradients at `s`, as a function of memory. That function is a staircase, and only
//! its corners are stored: bytes are never rounded, and one table answers for every budget.

use super::{Action, Costs};

/// A corner of the staircase: a schedule that no other beats in both memory and time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub bytes: u64,
    pub nanoseconds: u64,
    first: Move,
}

/// How a schedule for `s..=t` starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Move {
    /// Records `s`, in the way with this index.
    Record(u32),
    /// Runs ahead to this boundary.
    Advance(u32),
}

/// Corners in the whole table, which bounds the planner's own memory. Staircases with more than their
/// share are thinned, whatever the budget, so more budget still never gives a slower plan.
const TABLE_POINTS: usize = 80_000;
/// A run that ends with the chain gets this many shares. Each is built on the next, so their gaps would add up.
const FINAL_SHARES: usize = 10;

pub(crate) struct Solver<'a> {
    costs: &'a Costs,
    /// See [`Costs::all_between`].
    between: Vec<Vec<u64>>,
    /// At `t * (t + 1) / 2 + s`, by rising bytes and falling time.
    table: Vec<Vec<Point>>,
}

/// The fastest point that needs at most `bytes`.
fn within(staircase: &[Point], bytes: u64) -> Option<Point> {
    staircase[..staircase.partition_point(|point| point.bytes <= bytes)].last().copied()
}

/// Adds a point with no fewer bytes than the last, if it is faster.
fn extend(staircase: &mut Vec<Point>, point: Point) {
    match staircase.last_mut() {
        Some(last) if last.nanoseconds <= point.nanoseconds => {}
        Some(last) if last.bytes == point.bytes => *last = point,
        _ => staircase.push(point),
    }
}

/// The best schedules so far at every size. Most that are offered improve on none, and then nothing is copied.
#[derive(Default)]
struct Envelope {
    staircase: Vec<Point>,
    /// Buffers that are used again and again.
    better: Vec<Point>,
    merged: Vec<Point>,
}

impl Envelope {
    /// Offers the schedules that run `ahead`, then one of `later` while `held` more bytes are in use, then
    /// one of `earlier`.
    fn lower_in_turn(&mut self, ahead: Point, later: &[Point], held: u64, earlier: &[Point]) {
        let fastest = |staircase: &[Point]| staircase[staircase.len() - 1].nanoseconds;
        let mut next = Some((0, 0));
        let points = std::iter::from_fn(|| {
            let (i, j) = next?;
            next = match (later.get(i + 1), earlier.get(j + 1)) {
                (None, None) => None,
                (Some(a), Some(b)) if a.bytes + held <= b.bytes => Some((i + 1, j)),
                (_, Some(_)) => Some((i, j + 1)),
                (Some(_), None) => Some((i + 1, j)),
            };
            Some(Point {
                bytes: ahead.bytes.max(later[i].bytes + held).max(earlier[j].bytes),
                nanoseconds: ahead.nanoseconds + later[i].nanoseconds + earlier[j].nanoseconds,
                first: ahead.first,
            })
        });
        self.lower_by(points, ahead.nanoseconds + fastest(later) + fastest(earlier));
    }

    /// Takes those of `points` that beat the staircase, which wins a tie. They come by rising bytes, and
    /// none is faster than `least_time`.
    fn lower_by(&mut self, points: impl Iterator<Item = Point>, least_time: u64) {
        let Self { staircase, better, merged } = self;
        better.clear();
        // How many corners need no more bytes than the point in hand, and the time of the last of them.
        let mut passed = 0;
        let mut to_beat = u64::MAX;
        for point in points {
            while let Some(corner) = staircase.get(passed).filter(|corner| corner.bytes <= point.bytes) {
                to_beat = corner.nanoseconds;
                passed += 1;
            }
            if point.nanoseconds < to_beat {
                extend(better, point);
            } else if to_beat <= least_time {
                break;
            }
        }
        let (Some(first), Some(last)) = (better.first(), better.last()) else { return };

        // Only the corners between the first and the last of the better points can change.
        let start = staircase.partition_point(|corner| corner.bytes < first.bytes);
        let end = staircase.partition_point(|corner| corner.nanoseconds >= last.nanoseconds);
        let mut corners = staircase[start..end].iter().peekable();
        merged.clear();
        for &point in better.iter() {
            while let Some(&corner) = corners.next_if(|corner| corner.bytes <= point.bytes) {
                extend(merged, corner);
            }
            extend(merged, point);
        }
        staircase.splice(start..end, merged.iter().copied());
    }
}

/// About `most` corners, with the leanest and the fastest among them.
///
/// They are evenly spread in the logarithm of the time that they add to the fastest. Most budgets add
/// little, while the leanest schedules take many times as long.
fn thin(staircase: &[Point], most: usize) -> Vec<Point> {
    let [first, .., last] = *staircase else { return staircase.to_vec() };
    let negligible = last.nanoseconds / 50 + 1;
    let added = |point: &Point| (point.nanoseconds - last.nanoseconds + negligible) as f64;
    let factor =
        if staircase.len() > most { (added(&first) / added(&last)).powf(1.0 / most as f64) } else { 1.0 };
    let mut kept: Vec<Point> = Vec::new();
    for &point in staircase {
        if point == last || kept.last().is_none_or(|previous| added(previous) >= factor * added(&point)) {
            kept.push(point);
        }
    }
    kept.shrink_to_fit();
    kept
}

/// The bytes of the leanest of [`Solver::points`], at a small part of the cost: the same programme over memory alone.
pub(crate) fn least_bytes(costs: &Costs, recompute: bool) -> u64 {
    let count = costs.stages.len();
    let between = costs.all_between();
    // By first stage, and by the stage after the last. A run of none takes nothing.
    let mut least = vec![vec![0; count + 1]; count + 1];
    for t in 0..count {
        for s in (0..=t).rev() {
            let occasion = costs.occasion(s, t);
            let ways = if recompute { costs.stages[s].recordings.len() } else { 1 };
            let recording = |index: usize| {
                let way = costs.stages[s].recording(index, occasion);
                way.backward_peak
                    .max(costs.gradients[t + 1] + way.forward_peak)
                    .max(way.kept + least[s + 1][t + 1])
            };
            let mut best = (0..ways).map(recording).min();
            let mut ahead = 0;
            for j in (s + 1..=t).take_while(|&j| recompute && costs.stages[j - 1].repeatable) {
                let (_, peak) = costs.stages[j - 1].ahead(occasion, j - 1 > s);
                ahead = ahead.max(costs.gradients[t + 1] + between[s][j - 1] + peak);
                best = best.min(Some(ahead.max(least[j][t + 1] + between[s][j]).max(least[s][j])));
            }
            least[s][t + 1] = best.unwrap_or(0);
        }
    }
    least[0][count]
}

impl<'a> Solver<'a> {
    /// Without `recompute`, each stage is recorded in its first way and nothing runs ahead.
    pub(crate) fn new(costs: &'a Costs, recompute: bool) -> Self {
        let count = costs.stages.len();
        let share = TABLE_POINTS / (count * (count - 1) / 2 + count * FINAL_SHARES);
        let mut solver =
            Self { costs, between: costs.all_between(), table: vec![Vec::new(); count * (count + 1) / 2] };
        let mut best = Envelope::default();
        for t in 0..count {
            for s in (0..=t).rev() {
                best.staircase.clear();
                let ways = if recompute { costs.stages[s].recordings.len() } else { 1 };
                for way in 0..ways {
                    best.lower_by(solver.recording(s, t, way), 0);
                }
                let mut ahead = Point { bytes: 0, nanoseconds: 0, first: Move::Advance(0) };
                for j in (s + 1..=t).take_while(|&j| recompute && costs.stages[j - 1].repeatable) {
                    let (nanoseconds, peak) = costs.stages[j - 1].ahead(costs.occasion(s, t), j - 1 > s);
                    ahead = Point {
                        bytes: ahead.bytes.max(costs.gradients[t + 1] + solver.between[s][j - 1] + peak),
                        nanoseconds: ahead.nanoseconds + nanoseconds,
                        first: Move::Advance(j as u32),
                    };
                    best.lower_in_turn(ahead, solver.at(j, t), solver.between[s][j], solver.at(s, j - 1));
                }
                let shares = if t + 1 == count { FINAL_SHARES } else { 1 };
                solver.table[t * (t + 1) / 2 + s] = thin(&best.staircase, shares * share);
            }
        }
        solver
    }

    fn at(&self, s: usize, t: usize) -> &[Point] {
        const NOTHING: &[Point] = &[Point { bytes: 0, nanoseconds: 0, first: Move::Record(0) }];
        if s > t { NOTHING } else { &self.table[t * (t + 1) / 2 + s] }
    }

    /// Schedules that record `s`, do the rest, and end with the backward of `s`.
    fn recording(&self, s: usize, t: usize, way: usize) -> impl Iterator<Item = Point> {
        let option = self.costs.stages[s].recording(way, self.costs.occasion(s, t));
        let floor = option.backward_peak.max(self.costs.gradients[t + 1] + option.forward_peak);
        self.at(s + 1, t).iter().map(move |rest| Point {
            bytes: floor.max(option.kept + rest.bytes),
            nanoseconds: option.nanoseconds + rest.nanoseconds,
            first: Move::Record(way as u32),
        })
    }

    /// The whole chain's trade-off, from the least memory to the least time.
    pub(crate) fn points(&self) -> &[Point] {
        self.at(0, self.costs.stages.len() - 1)
    }

    /// The fastest schedule within `bytes`, if there is one.
    pub(crate) fn schedule(&self, bytes: u64) -> Option<Vec<Action>> {
        let mut actions = Vec::new();
        self.unfold(0, self.costs.stages.len() - 1, bytes, &mut actions).map(|()| actions)
    }

    fn unfold(&self, s: usize, t: usize, bytes: u64, actions: &mut Vec<Action>) -> Option<()> {
        if s > t {
            return Some(());
        }
        let Point { bytes, first, .. } = within(self.at(s, t), bytes)?;
        match first {
            Move::Record(way) => {
                let option = self.costs.stages[s].recording(way as usize, self.costs.occasion(s, t));
                actions.push(Action::Record { stage: s, way: option.way });
                self.unfold(s + 1, t, bytes - option.kept, actions)?;
                actions.push(Action::Backward { stage: s });
                Some(())
            }
            Move::Advance(to) => {
                let to = to as usize;
                actions.push(Action::Advance { from: s, to });
                self.unfold(to, t, bytes - self.between[s][to], actions)?;
                self.unfold(s, to - 1, bytes, actions)
            }
        }
    }
}
