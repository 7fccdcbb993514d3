//! On a GPU, with the kernels of `kernels.cuh`.

use super::CrossEntropy;
use crate::Result;
use crate::backend::cuda::{
    CudaForm, Hardware, Kind, Queue, Span, Teams, lanes, launch, optional_id, room, twins,
};
use crate::backend::{Array, total};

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
    ScoreRows { targets: Targets, logits: Span, summaries: Span }
    TotalRows { targets: Targets, summaries: Span, loss: Span, correct: Span, flag: Span, scored: Span }
    LogitGradient { targets: Targets, logits: Span, summaries: Span, scale: f32 }
}

/// The size of the kernels' `Summary`.
const SUMMARY: usize = 16;

fn pieces(logits: &Array) -> [usize; 1] {
    [logits.height().saturating_mul(SUMMARY)]
}

// SAFETY: each row has a target and each class a weight, and the kernels skip a target beyond the classes.
unsafe impl CudaForm for CrossEntropy<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.logits))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { logits: values, targets: ids, ignore, weighting, gradient, totals } = *self;
        let kind = Kind::of(values)?;
        let rows = values.height();
        let classes = values.width();
        let logits = values.into();
        let [spread, all_spread] = weighting.spread(classes);
        let targets = Targets {
            ids: ids.into(),
            rows,
            classes,
            ignore: optional_id(ignore),
            weights: weighting.weights.map(|(weights, _)| weights).into(),
            smoothing: weighting.smoothing,
            spread,
            all_spread,
        };
        let [summaries] = queue.split(pieces(values))?;
        let total = |index| launch::total(totals, index);
        let total_rows = TotalRows {
            targets,
            summaries,
            loss: total(total::LOSS)?,
            correct: total(total::CORRECT)?,
            flag: total(total::BAD_IDS)?,
            scored: total(total::SCORED)?,
        };
        queue.in_teams(Teams::for_rows(values, &[logits])?, ScoreRows { targets, logits, summaries })?;
        queue.in_teams(Teams::over(1, rows), total_rows)?;
        let Some(scale) = gradient else { return Ok(()) };
        let kernel = LogitGradient { targets, logits, summaries, scale };
        queue.packed(kind, lanes(&[classes], &[logits]), values.len(), kernel)
    }
}
