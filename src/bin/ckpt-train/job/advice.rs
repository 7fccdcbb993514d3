//! One sentence on where a step's peak is, and what would lower it most.

use ckpt_train::trace::{Phase, Trace};
use ckpt_train::{Budget, Bytes, Plan, Result};

use super::Job;
use super::options::{self, Choice};

/// A saving below this share of the peak is not worth a mention.
const WORTHWHILE: u64 = 50;

/// How a job could take less memory.
pub(crate) struct Savings {
    /// The plan for the least budget, with the same settings but the mode.
    leanest: Plan,
    /// What a refusal of that budget would offer.
    options: Vec<Choice>,
}

impl Savings {
    pub(crate) fn of(job: &Job) -> Result<Self> {
        let job = job.with_settings(&["plan.mode=auto".into()])?;
        let leanest = job.builder()?.budget(Budget::Minimum).plan()?;
        let options = options::find(&job, &leanest, leanest.minimum_budget() - Bytes::mib(1));
        Ok(Self { leanest, options })
    }
}

fn place(trace: &Trace) -> String {
    let peak = &trace.peak;
    let (block, layer) = trace.place(peak);
    let work = match peak.phase {
        Phase::Loading => "loading".into(),
        Phase::Optimizer => "the optimizer's step".into(),
        _ if peak.recomputed => "the recomputation".into(),
        phase => format!("the {phase}"),
    };
    let block = block.map(|block| format!(" of {}", block.name));
    let layer = layer.map(|layer| format!(", at {}", layer.label()));
    format!("{work}{}{}", block.unwrap_or_default(), layer.unwrap_or_default())
}

/// Of a step under `plan`.
pub(crate) fn sentence(trace: &Trace, plan: &Plan, Savings { leanest, options }: &Savings) -> String {
    let total = trace.peak.total_bytes;
    let (largest, size) =
        trace.peak.categories.parts().into_iter().max_by_key(|&(_, size)| size).unwrap_or_default();
    let mut remedies = Vec::new();
    let replanned = plan.predicted_peak() - leanest.predicted_peak();
    if replanned.get() > total.get() / WORTHWHILE {
        remedies.push(format!(
            "`--mode auto --budget min`, at {:.2} times the baseline's time, would lower it by about {}",
            leanest.predicted_time_ratio(),
            replanned.whole_mib()
        ));
    }
    // The best that changes no result, and a better one that does.
    let mut to_beat = leanest.minimum_budget();
    for changes_results in [false, true] {
        let alike = options.iter().filter(|choice| choice.changes_results == changes_results);
        let Some(best) = alike.min_by_key(|choice| choice.minimum_budget_bytes) else { continue };
        if best.minimum_budget_bytes < to_beat {
            to_beat = best.minimum_budget_bytes;
            let results = if changes_results { ", which changes results," } else { "" };
            remedies.push(format!("`{}`{results} would lower the minimum budget to {to_beat}", best.flags()));
        }
    }
    if remedies.is_empty() {
        remedies.push("only a smaller model or smaller examples would lower it".into());
    }
    format!(
        "The peak, {total} allocated, is in {}, and {:.0}% of it is {largest}; {}.",
        place(trace),
        100.0 * size.get() as f64 / total.get().max(1) as f64,
        remedies.join("; ")
    )
}
