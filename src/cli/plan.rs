//! `ckpt-train plan`

use std::path::Path;

use serde::Serialize;

use super::advice;
use super::args::{Flags, Questions};
use super::job::Job;
use super::max_batch::{self, Largest};
use super::output::{note, print, print_json, table};
use super::page::Page;
use crate::ops::Backend;
use crate::plan::Keep;
use crate::report::Run;
use crate::train::Tradeoff;
use crate::{BlockPlan, Bytes, Error, Plan, Result, TrainerBuilder};

/// Above this many blocks, neighbours that are treated alike share a row.
const MOST_ROWS: usize = 40;

/// What `--json` prints.
#[derive(Serialize)]
struct Printed<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    #[serde(flatten)]
    answers: &'a Answers,
    /// Absent if the config names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    weights_checked: Option<bool>,
}

#[derive(Serialize)]
struct Answers {
    #[serde(skip_serializing_if = "Option::is_none")]
    sweep: Option<Vec<Tradeoff>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_batch: Option<Vec<Largest>>,
}

pub(super) fn run(path: &Path, questions: Questions, flags: &Flags) -> Result<()> {
    let (page, mut job) = (Page::open("plan", path, flags)?, Job::for_planning(path, flags)?);
    let card = Backend::paper_card_description();
    let assumption =
        job.paper_card.then(|| format!("There is no card here, so this plans for one of {card}."));
    assumption.iter().for_each(note);
    let builder = job.builder(flags)?;
    let plan = builder.clone().plan()?;
    let weights_checked = check_weights(&mut job, &plan)?;
    let mut answers = Answers {
        sweep: questions.sweep.then(|| builder.clone().sweep()).transpose()?,
        max_batch: questions.max_batch.then(|| max_batch::find(&job, flags, plan.budget())).transpose()?,
    };
    let tables = [
        answers.sweep.as_deref().map(tradeoffs),
        answers.max_batch.as_deref().map(|all| max_batch::render(all, plan.budget())),
    ];
    let tables: Vec<String> = tables.into_iter().flatten().collect();
    if flags.json {
        print_json(&Printed { plan: &plan, answers: &answers, weights_checked })?;
    } else if tables.is_empty() {
        print(format_args!("{}\n\n{}\n\n{}\n\n{}", job.title(), blocks(&plan), peak(&plan), summary(&plan)))?;
    } else {
        print(format_args!("{}\n\n{}", job.title(), tables.join("\n\n")))?;
    }
    if let Some(page) = page {
        answers.sweep = Some(answers.sweep.map_or_else(|| builder.clone().sweep(), Ok)?);
        let trace = builder.clone().foresee(&plan)?;
        let advice = advice::sentence(&trace, &plan, &advice::leanest(builder)?, job.rows);
        let (notes, run) =
            (assumption.into_iter().chain([advice]).collect(), Run::new(&plan, Some(&trace), false));
        page.write(job.title(), notes, serde_json::json!(answers), &run)?;
    }
    match answers.max_batch {
        Some(all) if all.iter().all(|mode| mode.batch_size == 0) => Err(Error::Budget(format!(
            "no batch fits in {}, in any mode; try a smaller model, freezing part of it, or an optimizer with less state",
            plan.budget()
        ))),
        _ if tables.is_empty() => plan.require_fit().map(drop),
        _ => Ok(()),
    }
}

/// Checks the starting weights as training would, unless that takes a download. `None` if there are none.
fn check_weights(job: &mut Job, plan: &Plan) -> Result<Option<bool>> {
    let Some(name) = job.config.model.weights.clone() else { return Ok(None) };
    let Some(path) = job.visible_weights()? else {
        note(format_args!("note: the weights are not checked, since {name} has not been downloaded"));
        return Ok(Some(false));
    };
    if !plan.fits() {
        note("note: the weights are not checked, since the plan does not fit");
        return Ok(Some(false));
    }
    job.fit_weights(&path)?.notices.iter().for_each(|notice| note(format_args!("note: {notice}")));
    Ok(Some(true))
}

/// The settings of a new run, with its starting weights, and its plan. That is `plan`, unless the weights
/// turn out to change the model.
pub(super) fn starting(job: &mut Job, plan: Plan, flags: &Flags) -> Result<(TrainerBuilder, Plan)> {
    let (builder, changed) = job.starting(flags)?;
    let plan = if changed { fitting(&builder, flags)? } else { plan };
    Ok((builder, plan))
}

/// The plan for a command that runs it. One that does not fit is all that `--json` prints.
pub(super) fn fitting(builder: &TrainerBuilder, flags: &Flags) -> Result<Plan> {
    let plan = builder.clone().plan()?;
    if flags.json && !plan.fits() {
        print_json(&plan)?;
    }
    plan.require_fit()
}

/// The least budget for each time that prints differently, and the last of all.
fn tradeoffs(sweep: &[Tradeoff]) -> String {
    let time = |row: &Tradeoff| format!("{:.2}", row.predicted_time_ratio);
    let mut shown: Vec<&Tradeoff> =
        sweep.chunk_by(|a, b| time(a) == time(b)).map(|alike| &alike[0]).collect();
    shown.extend(sweep.last());
    shown.dedup_by_key(|row| row.budget_bytes);
    let rows = shown.into_iter().map(|row| {
        let [half, recomputed, pieces] =
            [row.half_blocks, row.recomputed_blocks, row.micro_batches].map(|n| n.to_string());
        [row.budget_bytes.to_string(), time(row), half, recomputed, pieces]
    });
    let header = ["budget", "time over baseline", "blocks in 16 bits", "blocks recomputed", "micro-batches"];
    format!("The fastest plan for each budget:\n{}", table(header, &[0, 1, 2, 3, 4], rows))
}

fn treatment(block: &BlockPlan) -> String {
    let passes = match block.forward_passes() {
        1 => "runs once".into(),
        2 => "recomputed once".into(),
        passes => format!("recomputed {} times", passes - 1),
    };
    match block.keep {
        Keep::All => passes,
        Keep::Less => format!("{passes}; keeps less, by redoing cheap parts or in smaller tiles"),
        Keep::Least => format!("{passes}; keeps least, by redoing costly parts or in small tiles"),
    }
}

fn blocks(plan: &Plan) -> String {
    let many = plan.blocks().len() > MOST_ROWS;
    let runs = plan.blocks().chunk_by(|a, b| many && a.dtype() == b.dtype() && treatment(a) == treatment(b));
    let rows = runs.map(|run| {
        let (first, kept) = (&run[0], run.iter().map(|block| block.kept_bytes).sum::<Bytes>());
        let name = match run {
            [_, .., last] => format!("{} to {} ({})", first.name(), last.name(), run.len()),
            _ => first.name().into(),
        };
        [name, first.dtype().as_str().into(), kept.to_string(), treatment(first)]
    });
    table(["block", "type", "kept for backward", "what happens"], &[2], rows)
}

pub(super) fn shares(parts: [(&str, Bytes); 7], total: Bytes) -> String {
    let row = |(name, size): (&str, Bytes)| {
        [name.into(), size.to_string(), format!("{:.0}%", 100.0 * size.get() as f64 / total.get() as f64)]
    };
    table(["what", "size", "share"], &[1, 2], parts.map(row))
}

fn peak(plan: &Plan) -> String {
    format!("The peak is in {}:\n{}", plan.peak.phase, shares(plan.peak.parts(), plan.predicted_peak()))
}

/// The plan in two lines.
pub(super) fn summary(plan: &Plan) -> String {
    let count = |test: fn(&BlockPlan) -> bool| plan.blocks().iter().filter(|block| test(block)).count();
    format!(
        "plan: predicted peak {}, budget {}, minimum {}\n      mode {}: of {} blocks, {} in 16 bits and {} recomputed; {:.2} times the baseline's time{}",
        plan.predicted_peak(),
        plan.budget(),
        plan.minimum_budget(),
        plan.mode,
        plan.blocks().len(),
        count(|block| block.dtype().size_in_bytes() == 2),
        count(|block| block.forward_passes() > 1),
        plan.predicted_time_ratio(),
        if plan.micro_batches() > 1 {
            format!(", in {} micro-batches", plan.micro_batches())
        } else {
            String::new()
        }
    )
}
