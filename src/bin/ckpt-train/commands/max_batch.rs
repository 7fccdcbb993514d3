//! `ckpt-train plan --max-batch`

use ckpt_train::{Bytes, Error, Mode, Plan, Result};
use serde::Serialize;

use crate::config::{DataKind, limits};
use crate::job::Job;
use crate::terminal::output::table;

#[derive(Serialize)]
pub(crate) struct Largest {
    mode: Mode,
    /// Zero if none fits.
    pub batch_size: usize,
    /// Whether the data or the limit on `data.batch_size` ends the search, rather than the budget.
    unbounded: bool,
    predicted_peak_bytes: Option<Bytes>,
    predicted_time_ratio: Option<f64>,
    micro_batches: Option<usize>,
}

/// Guesses that are interpolated before any is blind. Nearly every search ends within these.
const TRUSTED_GUESSES: usize = 8;
/// The most that one guess may multiply the size by, since a larger batch takes longer to plan.
const MOST_GROWTH: usize = 16;

/// The largest size in `least..=most` that `probe` accepts, when it accepts the sizes up to some point.
///
/// `probe` also estimates by how much a size is too large. That is nearly linear, so each guess is where the
/// line through the last two estimates meets zero. If that is slow, every other guess halves what is left.
fn search<T>(
    [least, first, most]: [usize; 3],
    mut probe: impl FnMut(usize) -> Result<(Option<T>, f64)>,
) -> Result<Option<(usize, T)>> {
    let mut best = None;
    let mut undecided = least..most + 1;
    let mut guess = first;
    let mut previous: Option<(f64, f64)> = None;
    let mut slope = 1.0;
    for turn in 1.. {
        if undecided.is_empty() {
            break;
        }
        let size = guess.clamp(undecided.start, undecided.end - 1);
        let (found, excess) = probe(size)?;
        if let Some(found) = found {
            best = Some((size, found));
            undecided.start = size + 1;
        } else {
            undecided.end = size;
        }

        let x = size as f64;
        if let Some((x0, y0)) = previous.replace((x, excess)) {
            let rise = (excess - y0) / (x - x0);
            // Small batches may all peak in the optimizer's update, which says nothing of where the line starts.
            if rise > 0.0 || undecided.end > most || best.is_none() {
                slope = rise;
            }
        }
        let root = x - excess / slope;
        let farthest = size.saturating_mul(MOST_GROWTH);
        guess = if slope > 0.0 && root.is_finite() && (turn <= TRUSTED_GUESSES || turn % 2 == 0) {
            (root as usize).min(farthest)
        } else if undecided.end > most {
            farthest
        } else if best.is_none() {
            least
        } else {
            undecided.start.midpoint(undecided.end)
        };
    }
    Ok(best)
}

/// The largest batch in one mode, with its plan. `sizes` are those of [`search`].
fn largest_in(job: &Job, mode: Mode, budget: Bytes, sizes: [usize; 3]) -> Result<Option<(usize, Plan)>> {
    // A minimum is rounded up to whole MiB.
    let room = (budget.get() >> 20 << 20) as f64;
    let mut bytes_per_row = None;
    search(sizes, |rows| match job.with_rows(rows).builder()?.mode(mode).budget(budget).plan() {
        Ok(plan) => {
            let growing = plan.peak.activations + plan.peak.temporaries + plan.peak.batch;
            let bytes_per_row = *bytes_per_row.get_or_insert(growing.get() as f64 / rows as f64);
            let excess_rows = (plan.exact_minimum.get() as f64 - room) / bytes_per_row;
            Ok((Some(plan).filter(Plan::fits), excess_rows))
        }
        Err(Error::Budget(_)) => Ok((None, f64::INFINITY)),
        Err(other) => Err(other),
    })
}

/// In each mode.
pub(crate) fn find(job: &Job, budget: Bytes) -> Result<Vec<Largest>> {
    let least = if job.config.model.kind.has_batch_norm { 2 } else { 1 };
    let most = match job.config.data.kind {
        DataKind::Synthetic => limits::BATCH_SIZE,
        _ => limits::BATCH_SIZE.min(job.data.examples().into_iter().max().unwrap_or(0) as usize),
    };
    let has_micro_batches = job.model()?.takes_micro_batches();
    // The batch in use and the one being read must fit by themselves. Planning a far larger one takes memory too.
    let row_bytes = (job.with_rows(2).reserve() - job.with_rows(1).reserve()).get().max(1);
    let conceivable = usize::try_from(budget.get() / (2 * row_bytes)).unwrap_or(most);
    let mut all: Vec<Largest> = Vec::new();
    for mode in [Mode::Baseline, Mode::Amp, Mode::Checkpoint, Mode::Both, Mode::Auto] {
        // Each mode starts from the answer before it. In micro-batches, a very large batch is likely to fit.
        let first = match all.last() {
            Some(_) if mode == Mode::Checkpoint && has_micro_batches => conceivable,
            Some(before) => before.batch_size,
            None => job.rows,
        };
        let (batch_size, plan) = largest_in(job, mode, budget, [least, first, most])?.unzip();
        all.push(Largest {
            mode,
            batch_size: batch_size.unwrap_or(0),
            unbounded: batch_size == Some(most),
            predicted_peak_bytes: plan.as_ref().map(Plan::predicted_peak),
            predicted_time_ratio: plan.as_ref().map(Plan::predicted_time_ratio),
            micro_batches: plan.as_ref().map(Plan::micro_batches),
        });
    }
    Ok(all)
}

pub(crate) fn render(all: &[Largest], budget: Bytes) -> String {
    let rows = all.iter().map(|row| {
        let batch = match row.batch_size {
            0 => "none fits".into(),
            limits::BATCH_SIZE => format!("the most allowed ({} examples)", row.batch_size),
            size if row.unbounded => format!("the whole data set ({size} examples)"),
            size => size.to_string(),
        };
        let cells = [
            Some(row.mode.to_string()),
            Some(batch),
            row.predicted_peak_bytes.map(|peak| peak.to_string()),
            row.predicted_time_ratio.map(|ratio| format!("{ratio:.2}")),
            row.micro_batches.filter(|&count| count > 1).map(|count| count.to_string()),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
    });
    let header = ["mode", "largest batch", "predicted peak", "time (baseline = 1)", "micro-batches"];
    format!("The largest batch that fits in {budget}:\n{}", table(header, &[1, 2, 3, 4], rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_edge_in_few_probes_whatever_the_shape_of_the_cost() {
        let costs: [fn(f64) -> f64; 4] = [|x| x, |x| x * x, |x| (x / 97.0).floor(), f64::ln];
        for (cost, edge) in
            costs.iter().flat_map(|cost| [0, 1, 2, 96, 193, 4073, 99_909].map(|edge| (cost, edge)))
        {
            let mut probes = 0;
            let found = search([2, 128, 50_000], |size| {
                probes += 1;
                Ok(((size <= edge).then_some(()), cost(size as f64) - cost(edge as f64)))
            });
            assert_eq!(found.unwrap().map(|found| found.0), (edge >= 2).then_some(edge.min(50_000)));
            assert!(probes <= 50, "{probes} probes for {edge}");
        }
    }

    #[test]
    fn a_cost_that_is_flat_and_then_linear_takes_a_handful_of_probes() {
        for edge in [0, 7, 40, 333, 9000] {
            let mut probes = 0;
            let found = search([2, 32, 50_000], |size| {
                probes += 1;
                // The estimate is three times too large, and small batches all peak in the optimizer's update.
                let excess = 3.0 * (size.max(5) as f64 - edge as f64 - 0.5);
                Ok(((excess < 0.0).then_some(()), excess))
            });
            assert_eq!(found.unwrap().map_or(0, |found| found.0), edge);
            assert!(probes <= 7, "{probes} probes for {edge}");
        }
    }
}
