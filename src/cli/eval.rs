//! `ckpt-train eval`

use std::path::Path;

use serde_json::json;

use super::args::Flags;
use super::job::Job;
use super::output::{note, one_line, print, print_json};
use super::start::Saved;
use super::tuning;
use crate::checkpoint::{LABELS, MODEL};
use crate::data::{Allowance, Data, Prefetch, Split};
use crate::engine::Precision;
use crate::metrics::Validation;
use crate::train::{ForwardPass, Inference, Limits};
use crate::{Batch, Error, Metrics, Mode, Result, device};

pub(super) fn run(path: &Path, flags: &Flags) -> Result<()> {
    let saved = Saved::find(path, &[LABELS, MODEL])?;
    let job = open(&saved, flags)?;
    if job.data.validation_batches() == 0 {
        let cause = "this run has no validation data; name some with --set data.validation=PATH";
        return Err(Error::in_file(path, cause));
    }
    let report_notices =
        || job.data.notices().into_iter().for_each(|notice| note(format_args!("note: {notice}")));
    report_notices();
    let inference = load(&saved, &job)?;
    saved.checkpoint.release();

    let mut metrics = Metrics::default();
    for batch in Prefetch::new(job.data.clone(), Split::Validation, 0..job.data.validation_batches()) {
        let (_, of_batch) = inference.run(0, &job.batch(batch?)?)?;
        metrics += of_batch;
        report_notices();
    }
    let result = Validation::from(metrics);
    if let Some(warning) = result.warning() {
        note(format_args!("warning: {warning}"));
    }

    let folder = saved.checkpoint.path().display();
    let accuracy = job.accuracy();
    let [_, examples] = job.data.examples();
    let peak = inference.peak();
    if !flags.json {
        return print(format_args!(
            "{}: {}, over {examples} examples; peak {peak}",
            one_line(&folder),
            result.describe(accuracy.name)
        ));
    }
    print_json(&json!({
        "checkpoint": folder.to_string(),
        "examples": examples,
        "loss": result.loss,
        "accuracy": result.accuracy,
        "accuracy_per": accuracy.per,
        "budget_bytes": inference.budget,
        "predicted_peak_bytes": inference.predicted_peak,
        "peak_bytes": peak,
    }))
}

fn open(saved: &Saved, flags: &Flags) -> Result<Job> {
    let config = saved.config(flags)?;
    let device = device::select(&flags.device)?;
    let allowance = Allowance::new(config.plan.budget(), device.is_cpu());
    let has_room = allowance.admits(saved.label_parsing().bytes.get());
    let labels = if has_room { saved.labels()? } else { saved.unread_labels() };
    let data = Data::open_validation(&config, saved.record.task, labels, allowance)?;
    Ok(Job::new(data, config, device))
}

fn load(saved: &Saved, job: &Job) -> Result<Inference> {
    // The run's own precisions give the figures that it reported, in no more memory than it took.
    let mut trained = saved.state.schedule();
    if matches!(job.config.plan.mode, Mode::Baseline | Mode::Checkpoint) {
        trained.iter_mut().for_each(|schedule| schedule.precisions.fill(Precision::F32));
    }
    let pass = ForwardPass::new(job.model()?, Batch::shaped(&job.inputs())?).like(trained);
    let limits = Limits {
        device: &job.device,
        budget: job.config.plan.budget(),
        offload: tuning::leave(&job.config),
        reserve: job.reserve(),
        host: job.data.host_use().or_opening_with(saved.label_parsing()),
        remedy: Some("a smaller batch, with --set data.batch_size=N"),
    };
    tuning::load(&saved.checkpoint, &job.config, vec![pass], &limits)
}
