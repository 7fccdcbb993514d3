//! One sentence on where a step's peak is, and what would lower it most.

use crate::trace::{Phase, Trace};
use crate::{Budget, Bytes, Mode, Plan, Result, TrainerBuilder};

/// A saving below this share of the peak is not worth a mention.
const WORTHWHILE: u64 = 50;

/// The plan that takes the least memory with the same model, batch and optimizer.
pub(super) fn leanest(builder: TrainerBuilder) -> Result<Plan> {
    builder.mode(Mode::Auto).budget(Budget::Minimum).plan()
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

/// Of a step under `plan`, on a batch of `rows`.
pub(super) fn sentence(trace: &Trace, plan: &Plan, leanest: &Plan, rows: usize) -> String {
    let total = trace.peak.total_bytes;
    let parts = trace.peak.categories;
    let (largest, size) = parts.parts().into_iter().max_by_key(|&(_, size)| size).unwrap_or_default();
    let replanned = plan.predicted_peak() - leanest.predicted_peak();
    let replan = format!(
        "`--mode auto --budget min`, at {:.2} times the baseline's time,",
        leanest.predicted_time_ratio()
    );
    let halved = if rows > 1 { (parts.activations + parts.temporaries + parts.batch).get() / 2 } else { 0 };
    let remedies = [
        (Bytes::new((parts.gradients + parts.optimizer_state).get() / 2), "freezing half of the weights"),
        (Bytes::new(halved), "half the batch"),
        (parts.optimizer_state, "an optimizer with no state (sgd with no momentum)"),
        (replanned, &*replan),
    ];
    let (saving, remedy) = remedies.into_iter().max_by_key(|&(saving, _)| saving).unwrap_or_default();
    // Only another plan leaves the training itself as it is, so that is told even when it comes second.
    let also = if saving > replanned && replanned.get() > total.get() / WORTHWHILE {
        format!(", and {replan} by {}", replanned.whole_mib())
    } else {
        String::new()
    };
    format!(
        "The peak, {total} allocated, is in {}, and {:.0}% of it is {largest}; {remedy} would lower it most, by about {}{also}.",
        place(trace),
        100.0 * size.get() as f64 / total.get().max(1) as f64,
        saving.whole_mib()
    )
}
