//! Follows a step. Each time the step moves to another layer, the slice that it leaves is measured.
//!
//! On a sizer it follows the same code on shapes, so the prediction has the same slices as the real step.

use std::time::Instant;

use candle_core::DType;

use super::thinned::{Merge, Thinned};
use super::{Block, Categories, Cost, Layer, Phase, PhaseMemory, Slice, Trace};
use crate::Bytes;
use crate::memory::Reading;
use crate::ops::{Account, Backend};

/// How the kind of a layer ends whose backward takes a loss.
pub(crate) const LOSS: &str = "loss";

/// Half a MiB of slices, which the overhead has room for.
const MOST_SLICES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Forward { records: bool },
    Backward,
}

/// Where the step is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Cursor {
    phase: Phase,
    block: Option<(usize, Direction)>,
    layer: Option<usize>,
}

/// The counters between two slices.
#[derive(Clone, Copy, Default)]
struct Counters {
    seconds: f64,
    arrays: u64,
    reading: Reading,
    categories: Categories,
}

pub(crate) struct Tracer {
    backend: Backend,
    started: Instant,
    /// The caller's batch, where it is in the budgeted memory all step long.
    held_batch: Bytes,
    /// What a sizer takes for the memory outside its arrays.
    overhead: Bytes,
    cursor: Cursor,
    last: Counters,
    /// Micro-batches begun, and whether the newest has reached its backward.
    micro_batches: usize,
    in_backward: bool,
    newest_account: Account,
    phases: [PhaseMemory; Phase::ALL.len()],
    blocks: Vec<Block>,
    timeline: Thinned<Slice, MOST_SLICES>,
}

impl Merge for Slice {
    fn merge(self, next: Self) -> Self {
        let higher = if next.total_bytes > self.total_bytes { next } else { self };
        Self { start_seconds: self.start_seconds, seconds: self.seconds + next.seconds, ..higher }
    }
}

impl Cost {
    fn offer_output(&mut self, dims: &[usize], dtype: DType) {
        let bytes = dims.iter().fold(dtype.size_in_bytes() as u64, |n, &dim| n.saturating_mul(dim as u64));
        if Bytes::new(bytes) > self.output_bytes {
            self.shape = dims.to_vec();
            self.dtype = dtype.as_str();
            self.output_bytes = Bytes::new(bytes);
        }
    }
}

impl Tracer {
    /// Starts in [`Phase::Loading`], with the blocks' `names`.
    pub(crate) fn new<'a>(
        backend: &Backend,
        names: impl Iterator<Item = &'a str>,
        held_batch: Bytes,
        overhead: Bytes,
    ) -> Self {
        let mut newest_account = Account::BATCH;
        let block = |name: &str| {
            newest_account = newest_account.next();
            Block { name: name.into(), account: newest_account, ..Block::default() }
        };
        let mut tracer = Self {
            blocks: names.map(block).collect(),
            backend: backend.clone(),
            started: Instant::now(),
            held_batch,
            overhead,
            cursor: Cursor::default(),
            last: Counters::default(),
            micro_batches: 0,
            in_backward: false,
            newest_account,
            phases: Phase::ALL.map(|phase| PhaseMemory { phase, ..PhaseMemory::default() }),
            timeline: Thinned::default(),
        };
        tracer.last = Counters { seconds: 0.0, ..tracer.now() };
        tracer.started = Instant::now();
        tracer
    }

    /// Adds the peaks of loading the model to the first phase.
    pub(crate) fn include_loading(&mut self, reading: Reading) {
        let phase = &mut self.phases[Phase::Loading as usize];
        let PhaseMemory { allocated_bytes: allocated, reserved_bytes: reserved, .. } = *phase;
        phase.include(Reading { allocated, reserved, ..reading });
    }

    fn now(&self) -> Counters {
        let backend = &self.backend;
        let arrays = backend.live();
        let [weights, state, gradients, adopted] =
            [Account::WEIGHTS, Account::OPTIMIZER_STATE, Account::GRADIENTS, Account::BATCH]
                .map(|account| backend.balance(account));
        let batch = adopted.max(self.held_batch);
        let (reading, seconds) = if backend.is_sizing() {
            let (peak, nanoseconds) = backend.take_peak_and_time();
            let [allocated, peak] = [arrays, peak].map(|bytes| Bytes::new(bytes) - adopted + batch);
            let reading = Reading {
                allocated,
                peak_allocated: peak,
                reserved: allocated,
                peak_reserved: peak,
                outside: self.overhead,
            };
            (reading, self.last.seconds + nanoseconds as f64 / 1e9)
        } else {
            (backend.kernels().gauge().read(), self.started.elapsed().as_secs_f64())
        };
        // The allocator has the last word, since what a stock module's graph holds is only estimated.
        let mut other = reading.allocated;
        let activations = Bytes::new(arrays) - weights - state - gradients - adopted;
        let [weights, optimizer_state, gradients, batch, activations] =
            [weights, state, gradients, batch, activations].map(|claim| {
                let share = claim.min(other);
                other = other - share;
                share
            });
        let temporaries = Bytes::default();
        let categories =
            Categories { weights, optimizer_state, gradients, activations, temporaries, batch, other };
        Counters { seconds, arrays, reading, categories }
    }

    /// Ends the slice in progress.
    fn close(&mut self) {
        let before = self.last;
        let after = self.now();
        let Cursor { phase, block, layer } = self.cursor;
        let fuller = if after.reading.allocated > before.reading.allocated { after } else { before };
        let total = after.reading.peak_allocated.max(fuller.reading.allocated);
        let seconds = after.seconds - before.seconds;
        let pass = block.map(|(_, pass)| pass);
        let recomputed = phase == Phase::Backward && matches!(pass, Some(Direction::Forward { .. }));
        self.timeline.push(Slice {
            start_seconds: before.seconds,
            seconds,
            phase,
            recomputed,
            block: block.map(|block| block.0),
            layer,
            total_bytes: total,
            categories: Categories { temporaries: total - fuller.reading.allocated, ..fuller.categories },
            program_bytes: after.reading.outside,
            predicted_bytes: None,
        });
        let peak_reserved = after.reading.peak_reserved.max(before.reading.reserved).max(total);
        self.phases[phase as usize].include(Reading {
            peak_allocated: total,
            peak_reserved,
            ..after.reading
        });
        self.last = after;

        let Some((index, pass)) = block else { return };
        let change = if self.micro_batches == 1 { after.arrays as i64 - before.arrays as i64 } else { 0 };
        let Block { cost, layers, .. } = &mut self.blocks[index];
        for cost in layer.map(|layer| &mut layers[layer].cost).into_iter().chain([cost]) {
            match pass {
                Direction::Backward => {
                    cost.backward_change_bytes += change;
                    cost.backward_seconds += seconds;
                }
                Direction::Forward { records } => {
                    cost.forward_change_bytes += if records { change } else { 0 };
                    if recomputed {
                        cost.recompute_seconds += seconds;
                    } else {
                        cost.forward_seconds += seconds;
                    }
                }
            }
        }
    }

    fn go(&mut self, cursor: Cursor) {
        if cursor != self.cursor {
            self.close();
            self.cursor = cursor;
        }
        let block = cursor.block.map(|block| &self.blocks[block.0]);
        let account =
            block.map(|block| cursor.layer.map_or(block.account, |layer| block.layers[layer].account));
        self.backend.charge(account.unwrap_or_default());
    }

    /// The batch, or the next micro-batch, starts.
    pub(crate) fn piece(&mut self) {
        if self.micro_batches > 0 {
            self.go(Cursor { phase: Phase::Forward, ..Cursor::default() });
        }
        self.micro_batches += 1;
        self.in_backward = false;
    }

    /// Up to its first backward, a schedule runs each block once. So every forward after that is a repeat.
    pub(crate) fn forward(&mut self, block: usize, records: bool) {
        let phase = if self.in_backward { Phase::Backward } else { Phase::Forward };
        self.go(Cursor { phase, block: Some((block, Direction::Forward { records })), layer: None });
    }

    pub(crate) fn backward(&mut self, block: usize) {
        self.in_backward = true;
        self.go(Cursor { phase: Phase::Backward, block: Some((block, Direction::Backward)), layer: None });
    }

    pub(crate) fn optimizer(&mut self) {
        self.go(Cursor { phase: Phase::Optimizer, ..Cursor::default() });
    }

    /// The block in progress, if this is the pass that its figures are taken from.
    fn described(&mut self) -> Option<&mut Block> {
        let (block, pass) = self.cursor.block?;
        (self.micro_batches == 1 && pass == Direction::Forward { records: true })
            .then(|| &mut self.blocks[block])
    }

    /// A forward calls a layer. Gives its index, for [`Self::enter`].
    pub(crate) fn call(&mut self, kind: &'static str, name: &str) -> Option<usize> {
        let layers = &mut self.blocks[self.cursor.block?.0].layers;
        let known = layers.iter().position(|layer| layer.kind == kind && layer.name == name);
        let index = known.unwrap_or_else(|| {
            self.newest_account = self.newest_account.next();
            layers.push(Layer { name: name.into(), kind, account: self.newest_account, ..Layer::default() });
            layers.len() - 1
        });
        if let Some(block) = self.described() {
            block.layers[index].calls += 1;
        }
        self.enter(Some(index));
        Some(index)
    }

    /// Moves to a layer of the block in progress, or to the block's own code.
    pub(crate) fn enter(&mut self, layer: Option<usize>) {
        let Some((block, pass)) = self.cursor.block else { return };
        let is_loss = layer.is_some_and(|layer| self.blocks[block].layers[layer].kind.ends_with(LOSS));
        let phase = match pass {
            Direction::Backward if is_loss => Phase::Loss,
            Direction::Backward => Phase::Backward,
            Direction::Forward { .. } => self.cursor.phase,
        };
        self.go(Cursor { phase, layer, ..self.cursor });
    }

    /// An output of a layer of the block in progress, or of the block itself.
    pub(crate) fn output(&mut self, layer: Option<usize>, dims: &[usize], dtype: DType) {
        if let Some(Block { cost, layers, .. }) = self.described() {
            layer.map_or(cost, |layer| &mut layers[layer].cost).offer_output(dims, dtype);
        }
    }

    /// The block in progress has let go of all that its backward and later blocks do not need.
    pub(crate) fn settled(&mut self) {
        let backend = self.backend.clone();
        let Some(block) = self.described() else { return };
        block.cost.kept_bytes = backend.balance(block.account);
        for layer in &mut block.layers {
            layer.cost.kept_bytes = backend.balance(layer.account);
            block.cost.kept_bytes = block.cost.kept_bytes + layer.cost.kept_bytes;
        }
    }

    pub(crate) fn finish(mut self) -> Trace {
        self.close();
        let timeline = self.timeline.into_vec();
        Trace { peak: highest(&timeline), phases: self.phases.into(), blocks: self.blocks, timeline }
    }
}

/// The first on a tie.
fn highest(timeline: &[Slice]) -> Slice {
    timeline.iter().rev().max_by_key(|slice| slice.total_bytes).copied().unwrap_or_default()
}

impl PhaseMemory {
    fn include(&mut self, reading: Reading) {
        self.allocated_bytes = reading.allocated;
        self.reserved_bytes = reading.reserved;
        self.peak_allocated_bytes = self.peak_allocated_bytes.max(reading.peak_allocated);
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(reading.peak_reserved);
    }
}

impl Trace {
    /// What each slice holds, in the budget's terms.
    pub(crate) fn levels(&self) -> Vec<Bytes> {
        self.timeline.iter().map(|slice| slice.total_bytes + slice.program_bytes).collect()
    }

    /// Lays the [`Self::levels`] of a sizer's trace over this one, if it is of the same step.
    pub(crate) fn predict(&mut self, levels: Vec<Bytes>) {
        if levels.len() == self.timeline.len() {
            for (slice, level) in self.timeline.iter_mut().zip(levels) {
                slice.predicted_bytes = Some(level);
            }
            self.peak = highest(&self.timeline);
        }
    }
}
