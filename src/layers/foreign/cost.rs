//! What a module costs at any batch, fitted to what it allocated at a few small ones.

use candle_core::DType;

use super::growth::{Peak, Polynomial};
use super::signature::{Family, bytes};
use crate::memory::allocator;
use crate::memory::watch::Usage;

/// What Candle's matrix product may take to pack a weight, or a product that was too small to pack in the samples.
const PACKING: u64 = 4 << 20;
/// What it may take for each row of a packed operand. Rows are padded to a multiple, so the samples may hide it.
const PACKED_ROW: u64 = 2 << 10;
/// The blocks that one of Rayon's workers may hold at once: a tile, its result, and those of a tile that it steals.
const WORKER_BLOCKS: u64 = 3;

/// Candle's backward holds a gradient, the zeros that it is added to and their sum, for a tensor of the graph.
const HIDDEN_GRADIENTS: u64 = 3;

pub(super) type Output = (Vec<usize>, DType);

/// One run of a module in each of its phases.
pub(super) struct Sample {
    pub outputs: Vec<Output>,
    pub holds: Option<Vec<bool>>,
    pub running: Usage,
    pub recording: Usage,
    pub backward: Usage,
}

/// Bytes are on top of what is live when the phase starts.
#[derive(Clone, Default)]
pub(super) struct ModuleCost {
    pub outputs: Vec<Output>,
    /// See [`Record::holds`](super::record::Record::holds).
    pub holds: Option<Vec<bool>>,
    /// The peaks of a forward with no graph, of one with a graph, and of the backward.
    pub running: u64,
    pub recording: u64,
    pub backward: u64,
    /// What is held besides the outputs after a forward with no graph, since one may be a view, and with a graph.
    pub views: u64,
    pub graph: u64,
    /// Of a forward.
    pub nanoseconds: u64,
    /// Whether it gives another output when it runs again.
    pub unrepeatable: bool,
}

/// How one phase's memory grows.
#[derive(Clone)]
struct PhaseGrowth {
    elements: Peak,
    bookkeeping: Polynomial,
    bytes: Polynomial,
    /// Whether what it leaves of the bookkeeping is a line, so that no 64-bit tensor in it grows faster.
    bookkeeping_settled: bool,
    blocks: Polynomial,
    turnover: Polynomial,
    /// What is left at its end: tensors, bookkeeping, and in how many blocks.
    kept: Polynomial,
    kept_bookkeeping: Polynomial,
    kept_blocks: Polynomial,
    /// For packing: in the last sample, and what a row added to that.
    packing: u64,
    packing_per_row: u64,
    workers: u64,
}

/// What rounding `blocks` blocks of `bytes` in all up to whole pages can add.
fn with_rounding(bytes: u64, blocks: u64) -> u64 {
    bytes + allocator::most_rounding(bytes, blocks)
}

impl PhaseGrowth {
    fn fit(samples: &[&Usage]) -> Self {
        let series = |read: fn(&Usage) -> i64| samples.iter().map(|usage| read(usage)).collect::<Vec<i64>>();
        let curves = samples.iter().map(|usage| usage.curve.as_deref()).collect();
        let packing = series(|usage| usage.packing.peak - usage.packing.now);
        let last = packing[packing.len() - 1];
        let before_last = packing[packing.len().saturating_sub(2)];
        let worker_block = samples.last().map_or(0, |usage| usage.worker_block);
        Self {
            elements: Peak::fit(&series(|usage| usage.elements.peak), curves),
            bookkeeping: Polynomial::through_noise(&series(|usage| usage.bookkeeping.peak)),
            bytes: Polynomial::through_noise(&series(|usage| usage.bytes.peak)),
            turnover: Polynomial::through(&series(|usage| usage.turnover as i64)),
            bookkeeping_settled: Polynomial::exact(&series(|usage| usage.bookkeeping.now)).is_some(),
            blocks: Polynomial::through(&series(|usage| usage.blocks.peak)),
            kept: Polynomial::through(&series(|usage| usage.elements.now + usage.bytes.now)),
            kept_bookkeeping: Polynomial::through_noise(&series(|usage| usage.bookkeeping.now)),
            kept_blocks: Polynomial::through(&series(|usage| usage.blocks.now)),
            packing: last as u64,
            packing_per_row: (last - before_last).max(0) as u64,
            workers: WORKER_BLOCKS * worker_block * rayon::current_num_threads() as u64,
        }
    }

    /// `packing` is for the rows beyond the samples'. The bookkeeping is at least `wide`.
    fn peak(&self, rows: usize, packing: u64, input_bytes: u64, wide: u64) -> u64 {
        let elements = with_rounding(self.elements.at(rows), self.blocks.at(rows));
        let tensors = elements + self.bookkeeping.at(rows).max(wide) + self.bytes.at(rows);
        // No operand is packed into more than its own size.
        tensors + self.packing + packing.min(input_bytes + tensors).max(tensors.min(PACKING)) + self.workers
    }

    fn kept(&self, rows: usize) -> u64 {
        with_rounding(self.kept.at(rows), self.kept_blocks.at(rows)) + self.kept_bookkeeping.at(rows)
    }
}

/// A module's cost for every signature of a family.
#[derive(Clone)]
pub(super) struct CostModel {
    pub family: Family,
    outputs: Vec<(Vec<Polynomial>, DType)>,
    holds: Option<Vec<bool>>,
    /// Running, recording and backward.
    phases: [PhaseGrowth; 3],
    /// Bytes of all its parameters.
    weights: u64,
    pub unrepeatable: bool,
    /// The most that measuring it held, and that checking it in f32 does, weights included.
    pub probed: u64,
}

impl CostModel {
    /// `None` unless the samples settle the outputs' shapes.
    pub(super) fn fit(family: &Family, samples: &[Sample], weights: u64, unrepeatable: bool) -> Option<Self> {
        let first = &samples.first()?.outputs;
        let kinds =
            |outputs: &[Output]| outputs.iter().map(|(dims, dtype)| (dims.len(), *dtype)).collect::<Vec<_>>();
        if samples.iter().any(|sample| kinds(&sample.outputs) != kinds(first)) {
            return None;
        }
        let mut outputs = Vec::new();
        for (index, (dims, dtype)) in first.iter().enumerate() {
            let sizes =
                |axis: usize| samples.iter().map(|one| one.outputs[index].0[axis] as i64).collect::<Vec<_>>();
            let dims = (0..dims.len()).map(|axis| Polynomial::exact(&sizes(axis))).collect::<Option<_>>()?;
            outputs.push((dims, *dtype));
        }
        let phase =
            |read: fn(&Sample) -> &Usage| PhaseGrowth::fit(&samples.iter().map(read).collect::<Vec<_>>());
        let phases = [phase(|one| &one.running), phase(|one| &one.recording), phase(|one| &one.backward)];
        let holds = samples.last()?.holds.clone();
        Some(Self { family: family.clone(), outputs, holds, phases, weights, unrepeatable, probed: 0 })
    }

    /// Whether another sample would change nothing.
    pub(super) fn is_settled(&self) -> bool {
        self.phases.iter().all(|phase| phase.elements.settled && phase.bookkeeping_settled)
    }

    /// Whether no forward tensor grows faster than the rows, as one of all their pairs would.
    pub(super) fn is_linear(&self) -> bool {
        self.phases[..2].iter().all(|phase| phase.elements.is_linear())
    }

    pub(super) fn at(&self, rows: usize) -> ModuleCost {
        let [running, recording, backward] = &self.phases;
        let shape = |dims: &[Polynomial]| dims.iter().map(|dim| dim.at(rows) as usize).collect();
        let outputs: Vec<Output> = self.outputs.iter().map(|(dims, dtype)| (shape(dims), *dtype)).collect();
        let output_bytes: u64 = outputs.iter().map(|(dims, dtype)| bytes(dims, *dtype)).sum();

        // In the backward, packing a weight's gradient can hide what grows with the rows.
        let per_row = self.phases.iter().map(|phase| phase.packing_per_row).fold(PACKED_ROW, u64::max);
        let packing = if self.family.is_fixed() { 0 } else { per_row.saturating_mul(rows as u64) };
        let input_bytes = self.family.at(rows).input_bytes();
        // Tensors of 64 bits are counted with the bookkeeping, whose peak hides them. The graph's size does not.
        let wide = recording.kept_bookkeeping.at(rows);
        let recording_peak = recording.peak(rows, packing, input_bytes, wide + wide / 2);

        // A guess, since a clock would make plans depend on noise: each weight meets each output position once.
        let positions = |(dims, _): &Output| {
            let widest = dims.iter().skip(1).max().map_or(1, |&widest| widest.max(1));
            bytes(dims, DType::U8) / widest as u64
        };
        let products =
            self.weights.saturating_mul(outputs.iter().map(positions).max().unwrap_or(rows as u64));

        let mut backward_peak = backward.peak(rows, packing, input_bytes, HIDDEN_GRADIENTS * wide);
        if !backward.elements.matched {
            // The weights' gradients make a small batch's peak, and hide those of the activations.
            backward_peak += backward.turnover.at(rows).min(HIDDEN_GRADIENTS * recording.kept(rows));
        }
        ModuleCost {
            running: running.peak(rows, packing, input_bytes, wide),
            recording: recording_peak,
            backward: backward_peak,
            views: running.kept(rows).saturating_sub(output_bytes),
            graph: recording.kept(rows).saturating_sub(output_bytes),
            nanoseconds: recording_peak / 4 + products / 200,
            unrepeatable: self.unrepeatable,
            holds: self.holds.clone(),
            outputs,
        }
    }
}
