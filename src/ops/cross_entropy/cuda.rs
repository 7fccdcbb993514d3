//! On a GPU, with the kernels of `kernels.cuh`.

use super::{CrossEntropy, WeightedCrossEntropy, Weighting};
use crate::Result;
use crate::backend::cuda::{Hardware, Kind, Queue, Span, lanes, launch, optional_id, room, twins};
use crate::backend::{Array, CudaForm, total};

#[derive(Clone, Copy)]
#[repr(C)]
struct Targets {
    ids: Span,
    rows: usize,
    classes: usize,
    ignore: u64,
    weights: Span,
    smoothing: f32,
    spread: f32,
    all_spread: f32,
}

twins! {
    SummariseLogits { targets: Targets, logits: Span, summaries: Span, parts: usize }
    ScoreRows { targets: Targets, logits: Span, summaries: Span, figures: Span, parts: usize }
    TotalRows { targets: Targets, figures: Span, loss: Span, correct: Span, flag: Span, scored: Span }
    LogitGradient { targets: Targets, logits: Span, summaries: Span, scale: f32 }
}

/// The size of the kernels' `Summary`.
const SUMMARY: usize = 16;
/// What each row reports: its loss, whether its guess was right, and whether its target was out of range.
const FIGURES: usize = 3;

/// Threads for each row.
fn parts(logits: &Array) -> usize {
    logits.width().div_ceil(32).min(128)
}

fn pieces(logits: &Array) -> [usize; 2] {
    [parts(logits) * SUMMARY, FIGURES * size_of::<f32>()].map(|bytes| logits.height().saturating_mul(bytes))
}

// SAFETY: it is the weighted form, with no more arrays.
unsafe impl CudaForm for CrossEntropy<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.logits))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        self.weighted(Weighting::default()).run_cuda(queue)
    }
}

// SAFETY: each row has a target and each class a weight, and the kernels skip a target beyond the classes.
unsafe impl CudaForm for WeightedCrossEntropy<'_> {
    fn cuda_workspace(&self, hardware: Hardware) -> usize {
        self.of.cuda_workspace(hardware)
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let CrossEntropy { logits: values, targets: ids, ignore, gradient, totals } = self.of;
        let kind = Kind::of(values)?;
        let rows = values.height();
        let classes = values.width();
        let parts = parts(values);
        let logits = values.into();
        let [spread, all_spread] = self.weighting.spread(classes);
        let targets = Targets {
            ids: ids.into(),
            rows,
            classes,
            ignore: optional_id(ignore),
            weights: self.weighting.weights.map(|(weights, _)| weights).into(),
            smoothing: self.weighting.smoothing,
            spread,
            all_spread,
        };
        let [summaries, figures] = queue.split(pieces(values))?;
        let total = |index| launch::total(totals, index);
        let total_rows = TotalRows {
            targets,
            figures,
            loss: total(total::LOSS)?,
            correct: total(total::CORRECT)?,
            flag: total(total::BAD_IDS)?,
            scored: total(total::SCORED)?,
        };
        queue.typed(kind, rows * parts, SummariseLogits { targets, logits, summaries, parts })?;
        queue.typed(kind, rows, ScoreRows { targets, logits, summaries, figures, parts })?;
        queue.untyped(FIGURES + 1, total_rows)?;
        let Some(scale) = gradient else { return Ok(()) };
        let kernel = LogitGradient { targets, logits, summaries, scale };
        queue.packed(kind, lanes(&[classes], &[logits]), values.len(), kernel)
    }
}
