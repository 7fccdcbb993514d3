//! `ckpt-train plan`

use std::path::Path;

use ckpt_train::memory::pinnable;
use ckpt_train::plan::{Keep, Tradeoff};
use ckpt_train::{BlockPlan, Bytes, Error, Plan, Processes, Result, TrainerBuilder};
use serde::Serialize;

use super::max_batch::{self, Largest};
use crate::args::{Flags, PlanFlags};
use crate::job::options::{self, Choice};
use crate::job::overview::Overview;
use crate::job::summary::summary;
use crate::job::{Job, advice};
use crate::report::page::Page;
use crate::report::{Curves, Run};
use crate::terminal::output::{note, print, print_json, say, table, warn};

/// Above this many blocks, neighbours that are treated alike share a row.
const MOST_ROWS: usize = 40;

/// Beyond this a recurrent model takes minutes to plan, and `plan` is for quick answers.
const MOST_TIME_STEPS: usize = 50_000;

/// What `--json` prints.
#[derive(Serialize)]
struct Printed<'a> {
    job: Overview,
    #[serde(flatten)]
    plan: &'a Plan,
    #[serde(flatten)]
    answers: &'a Answers,
    /// Only if the plan does not fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    options: Option<&'a [Choice]>,
    /// Absent if the config names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    weights_checked: Option<bool>,
}

#[derive(Default, Serialize)]
struct Answers {
    #[serde(skip_serializing_if = "Option::is_none")]
    sweep: Option<Vec<Tradeoff>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_batch: Option<Vec<Largest>>,
}

pub(crate) fn run(path: &Path, asked: PlanFlags, flags: Flags) -> Result<()> {
    let flags = &Flags { processes: Processes::imagined(asked.processes), ..flags };
    let page = Page::open("plan", path, flags)?;
    let mut job = Job::for_planning(path, flags)?;
    if job.time_steps() > MOST_TIME_STEPS {
        return Err(Error::Input(format!(
            "`plan` takes a recurrent model up to a length of {MOST_TIME_STEPS}; lower data.max_length\n\
             `train` and `profile` plan any length, and refuse a budget that is too small before they start"
        )));
    }
    let gpu = TrainerBuilder::assumed_gpu();
    let assumption =
        job.absent_gpu.then(|| format!("There is no card here, so this plans for one of {gpu}."));
    if let Some(assumption) = &assumption {
        say(assumption);
    }
    let builder = job.builder()?;
    let plan = builder.clone().plan()?;
    let weights_checked = check_weights(&mut job, &plan)?;
    let mut answers = Answers {
        sweep: asked.sweep.then(|| builder.clone().sweep()).transpose()?,
        max_batch: asked.max_batch.then(|| max_batch::find(&job, plan.budget())).transpose()?,
    };
    let mut tables = Vec::from_iter(answers.sweep.as_deref().map(|sweep| tradeoffs(sweep, plan.budget())));
    tables.extend(answers.max_batch.as_deref().map(|all| max_batch::render(all, plan.budget())));
    let is_refused = !plan.fits() && tables.is_empty();
    let options = is_refused.then(|| options::find(&job, &plan, plan.budget()));
    if let (host, free) = (plan.host_bytes(), pinnable())
        && host > free
    {
        warn(format_args!("this plan pins {host} of the host's memory, and this machine can spare {free}"));
    }
    let overview = Overview::of(&job, &plan);
    if flags.json {
        print_json(&Printed {
            job: overview,
            plan: &plan,
            answers: &answers,
            options: options.as_deref(),
            weights_checked,
        })?;
    } else if tables.is_empty() {
        let sections =
            [overview.to_string(), blocks(&job, &plan), peak(&plan)].into_iter().chain(places(&plan));
        print(sections.chain([summary(&plan)]).collect::<Vec<_>>().join("\n\n"))?;
    } else {
        print(format_args!("{overview}\n\n{}", tables.join("\n\n")))?;
    }
    if let Some(page) = page {
        answers.sweep = Some(answers.sweep.map_or_else(|| builder.clone().sweep(), Ok)?);
        let trace = builder.foresee(&plan)?;
        let advice = advice::sentence(&trace, &plan, &advice::Savings::of(&job)?);
        let notes = assumption.into_iter().chain([advice]).collect();
        let run = Run::new(&plan, Some(&trace), false, Curves::default());
        page.write(job.subject(), notes, serde_json::json!(answers), &run)?;
    }
    match answers.max_batch {
        Some(all) if all.iter().all(|mode| mode.batch_size == 0) => Err(Error::budget(format!(
            "no batch fits in {}, in any mode; try a smaller model, freezing part of it, or an optimizer with less state",
            plan.budget()
        ))),
        _ => options.map_or(Ok(()), |options| refuse(plan, &options).map(drop)),
    }
}

/// Checks the starting weights as training would, unless that takes a download. `None` if there are none.
fn check_weights(job: &mut Job, plan: &Plan) -> Result<Option<bool>> {
    let Some(name) = job.config.model.weights.clone() else { return Ok(None) };
    let Some(path) = job.visible_weights()? else {
        note(format_args!("the weights are not checked, since {name} has not been downloaded"));
        return Ok(Some(false));
    };
    // A refusal must stay inside the budget too.
    if !plan.fits() && !job.is_cheap_to_match() {
        note("the weights are not checked, since the budget is too small for that");
        return Ok(Some(false));
    }
    job.fit_weights(&path).map(|_| Some(true))
}

/// The settings of a new run, with its starting weights, and its plan. That is `plan`, unless the weights
/// turn out to change the model.
pub(super) fn starting(job: &mut Job, plan: Plan) -> Result<(TrainerBuilder, Plan)> {
    let (builder, changed) = job.starting()?;
    let plan = if changed { fitting(job)? } else { plan };
    Ok((builder, plan))
}

/// The plan for a command that runs it. One that does not fit is all that `--json` prints.
pub(super) fn fitting(job: &Job) -> Result<Plan> {
    let plan = job.builder()?.plan()?;
    if plan.fits() {
        return Ok(plan);
    }
    let options = options::find(job, &plan, plan.budget());
    if job.flags.json {
        print_json(&Printed {
            job: Overview::of(job, &plan),
            plan: &plan,
            answers: &Answers::default(),
            options: Some(&options),
            weights_checked: None,
        })?;
    }
    refuse(plan, &options)
}

/// The refusal of a plan that does not fit, with what would.
fn refuse(plan: Plan, options: &[Choice]) -> Result<Plan> {
    let advice = options::render(options, plan.budget());
    plan.require_fit().map_err(|refusal| refusal.reword_budget(|cause| format!("{cause}{advice}")))
}

/// The least budget for each time that prints differently, the last of all, and the plan that `budget` gets.
fn tradeoffs(sweep: &[Tradeoff], budget: Bytes) -> String {
    let time = |row: &Tradeoff| format!("{:.2}", row.predicted_time_ratio);
    let given = sweep.iter().rfind(|row| row.budget_bytes <= budget);
    let mut shown: Vec<&Tradeoff> =
        sweep.chunk_by(|a, b| time(a) == time(b)).map(|alike| &alike[0]).collect();
    shown.extend(sweep.last());
    shown.extend(given);
    shown.sort_by_key(|row| row.budget_bytes);
    shown.dedup_by_key(|row| row.budget_bytes);
    let rows = shown.into_iter().map(|row| {
        let is_given = given.is_some_and(|given| given.budget_bytes == row.budget_bytes);
        [
            row.budget_bytes.to_string(),
            time(row),
            row.half_blocks.to_string(),
            row.recomputed_blocks.to_string(),
            row.micro_batches.to_string(),
            if row.offloads { "yes" } else { "no" }.into(),
            if is_given { format!("<- your budget ({budget})") } else { String::new() },
        ]
    });
    let header = [
        "budget",
        "time (baseline = 1)",
        "16-bit blocks",
        "recomputed blocks",
        "micro-batches",
        "offloads",
        "",
    ];
    let below = match given {
        None => format!("\n<- your budget ({budget}) is below the minimum, which is the first row"),
        Some(_) => String::new(),
    };
    format!(
        "The fastest plan for each budget (times are estimates):\n{}{below}",
        table(header, &[0, 1, 2, 3, 4], rows)
    )
}

/// What is computed more than once in `block`, or otherwise done to save memory.
fn treatment(job: &Job, block: &BlockPlan) -> String {
    let whole = match block.forward_passes() {
        1 => None,
        2 => Some("whole block recomputed once".into()),
        3 => Some("whole block recomputed twice".into()),
        passes => Some(format!("whole block recomputed {} times", passes - 1)),
    };
    let least = block.keep == Keep::Least;
    let tiles = if least { "logits in the smallest tiles" } else { "logits in smaller tiles" };
    let part =
        (block.keep != Keep::All).then(|| job.kind().recomputed_in(block.name(), least).unwrap_or(tiles));
    let offloaded = block.offloaded.then_some("activations offloaded");
    let all: Vec<&str> = whole.as_deref().into_iter().chain(part).chain(offloaded).collect();
    if all.is_empty() { "-".into() } else { all.join("; ") }
}

fn blocks(job: &Job, plan: &Plan) -> String {
    let many = plan.blocks().len() > MOST_ROWS;
    let alike = |a: &BlockPlan, b: &BlockPlan| {
        (a.dtype(), a.forward_passes(), a.keep, a.offloaded)
            == (b.dtype(), b.forward_passes(), b.keep, b.offloaded)
    };
    let rows = plan.blocks().chunk_by(|a, b| many && alike(a, b)).map(|run| {
        let first = &run[0];
        let name = match run {
            [_, .., last] => format!("{} to {} ({} blocks)", first.name(), last.name(), run.len()),
            _ => first.name().into(),
        };
        let kept: Bytes = run.iter().map(|block| block.kept_bytes).sum();
        let mut treatments: Vec<String> = run.iter().map(|block| treatment(job, block)).collect();
        treatments.sort();
        treatments.dedup();
        [name, first.dtype().as_str().into(), kept.to_string(), treatments.join(" / ")]
    });
    table(["block", "type", "kept for backward", "to save memory"], &[2], rows)
}

/// A table's cell, which is a dash for nothing.
pub(super) fn size(bytes: Bytes) -> String {
    if bytes.get() > 0 { bytes.to_string() } else { "-".into() }
}

pub(super) fn shares(parts: [(&str, Bytes); 7], total: Bytes) -> String {
    let row = |(name, size): (&str, Bytes)| {
        [name.into(), size.to_string(), format!("{:.0}%", 100.0 * size.get() as f64 / total.get() as f64)]
    };
    table(["what", "size", "share"], &[1, 2], parts.map(row))
}

fn peak(plan: &Plan) -> String {
    let phase = plan.peak.phase.trim_start_matches("the ");
    let (parts, peak) = (plan.peak.parts(), plan.predicted_peak());
    if plan.peaks_while_opening() {
        let table = shares(parts, parts.iter().map(|part| part.1).sum());
        format!(
            "Reading the input takes the most memory, {peak}.\nMemory at a step's own peak ({phase}):\n{table}"
        )
    } else {
        format!("Memory at the peak ({phase}):\n{}", shares(parts, peak))
    }
}

/// What lives where, if anything is offloaded.
pub(super) fn places(plan: &Plan) -> Option<String> {
    let rows = plan.offload.rows().map(|(name, places)| {
        [name.into(), size(places.device), size(places.host), size(places.disk), size(places.file)]
    });
    let header = ["what", "in the budget", "on the host", "in offload_dir", "in the weights' file"];
    (plan.read_bytes().get() > 0)
        .then(|| format!("Where the state lives:\n{}", table(header, &[1, 2, 3, 4], rows)))
}
