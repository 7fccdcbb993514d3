//! `ckpt-train compare`. A peak belongs to a process, so each mode runs in one of its own.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ckpt_train::{Bytes, Error, Mode, Result};
use serde::{Deserialize, Serialize};

use crate::args::Flags;
use crate::job::Job;
use crate::report::page::Page;
use crate::run::metrics::Validation;
use crate::terminal::output::{print, print_json, say, table};
use crate::terminal::status;

/// What a run prints: its report, or the plan that did not fit.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Printed {
    losses: Vec<Option<f64>>,
    step_seconds: Vec<f64>,
    peak_bytes: Option<Bytes>,
    predicted_peak_bytes: Option<Bytes>,
    minimum_budget_bytes: Option<Bytes>,
    validation: Option<Validation>,
    /// Of a run that fitted.
    plan: Option<Minimum>,
}

#[derive(Deserialize)]
struct Minimum {
    minimum_budget_bytes: Bytes,
}

#[derive(Serialize)]
struct Row {
    mode: Mode,
    fits: bool,
    peak_bytes: Option<Bytes>,
    predicted_peak_bytes: Option<Bytes>,
    /// The median.
    step_seconds: Option<f64>,
    final_loss: Option<f64>,
    validation: Option<Validation>,
    /// The least budget in which this mode gets the plan that was measured, or else fits at all.
    needed_budget_bytes: Option<Bytes>,
    /// The least budget that this mode can meet, with any plan.
    minimum_budget_bytes: Option<Bytes>,
    /// Why there are no figures.
    error: Option<String>,
}

pub(crate) fn run(path: &Path, steps: Option<u64>, mut flags: Flags) -> Result<()> {
    flags.set.extend(steps.map(|steps| format!("train.steps={steps}")));
    let flags = &flags;
    // Bad input is reported once, here, rather than by each run.
    let page = Page::open("compare", path, flags)?;
    let job = Job::open(path, flags)?;
    job.builder()?.plan()?;
    let subject = job.subject();
    drop(job);
    let parts =
        page.as_ref().map(|_| tempfile::tempdir()).transpose().map_err(Error::io(&std::env::temp_dir()))?;
    let part = |mode: Mode| parts.as_ref().map(|folder| folder.path().join(mode.to_string()));
    let modes = [Mode::Baseline, Mode::Amp, Mode::Checkpoint, Mode::Both];
    let rows =
        modes.into_iter().map(|mode| measure(path, flags, mode, part(mode))).collect::<Result<Vec<_>>>()?;
    let results = serde_json::json!({ "runs": rows });
    if flags.json {
        print_json(&results)?;
    } else {
        print(render(&rows, subject.accuracy_name))?;
        say("budget needed: the --budget that holds the plan measured here");
        say(
            "minimum budget: the least that the mode fits in, with a slower plan if need be but no micro-batches",
        );
    }
    if let Some(page) = page {
        let mut finished = rows.iter().filter(|row| row.error.is_none()).filter_map(|row| part(row.mode));
        page.write_runs(subject, Vec::new(), results, |out| {
            finished.try_for_each(|part| std::io::copy(&mut File::open(part)?, out).map(drop))
        })?;
    }
    if rows.iter().all(|row| !row.fits) {
        let least = rows.iter().filter_map(|row| row.minimum_budget_bytes).min().unwrap_or_default();
        return Err(Error::budget(format!("no mode fits the budget: the minimum is {least}")));
    }
    if rows.iter().all(|row| row.error.is_some()) {
        return Err(Error::Diverged("no mode finished its run; the reasons are above".into()));
    }
    Ok(())
}

/// `part` is where the run leaves its part of the page.
fn measure(path: &Path, flags: &Flags, mode: Mode, part: Option<PathBuf>) -> Result<Row> {
    say(format_args!("== {mode}"));
    let program = std::env::current_exe().map_err(Error::io(Path::new("ckpt-train")))?;
    let overrides =
        flags.overrides().into_iter().chain(["checkpoint.save=false", "train.patience="].map(String::from));
    let output = Command::new(&program)
        .args(["train", "--json", "--compared", "--device", &flags.device, "--mode", &mode.to_string()])
        .args(overrides.map(|setting| format!("--set={setting}")))
        .args(part.into_iter().flat_map(|part| ["--report".into(), part]))
        .arg("--")
        .arg(path)
        .stderr(Stdio::inherit())
        .output()
        .map_err(Error::io(&program))?;
    let mut printed: Printed = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let code = output.status.code().and_then(|code| u8::try_from(code).ok());
    let refused_minimum = printed.minimum_budget_bytes;
    let error = match (code, refused_minimum) {
        (Some(0), _) => None,
        (Some(status::BAD_INPUT), _) => {
            return Err(Error::Input(format!("the {mode} run stopped on the bad input above")));
        }
        (Some(status::BUDGET), Some(minimum)) => Some(format!("does not fit: needs {minimum}")),
        _ => Some(format!("failed ({})", output.status)),
    };
    printed.step_seconds.sort_by(f64::total_cmp);
    let times = &printed.step_seconds;
    let count = times.len();
    Ok(Row {
        mode,
        fits: code != Some(status::BUDGET),
        peak_bytes: printed.peak_bytes,
        predicted_peak_bytes: printed.predicted_peak_bytes,
        step_seconds: (count > 0).then(|| (times[(count - 1) / 2] + times[count / 2]) / 2.0),
        final_loss: printed.losses.last().copied().flatten(),
        validation: printed.validation,
        needed_budget_bytes: refused_minimum.or(printed.predicted_peak_bytes.map(Bytes::whole_mib)),
        minimum_budget_bytes: refused_minimum.or(printed.plan.map(|plan| plan.minimum_budget_bytes)),
        error,
    })
}

fn render(rows: &[Row], accuracy_name: &str) -> String {
    // A baseline that does not fit still has a prediction to compare with.
    let baseline = rows[0].peak_bytes.or(rows[0].predicted_peak_bytes);
    let saving = |(peak, baseline): (Bytes, Bytes)| {
        format!("{:.0}%", 100.0 * (1.0 - peak.get() as f64 / baseline.get() as f64))
    };
    let cells = rows.iter().map(|row| {
        let peak = row.error.clone().or(row.peak_bytes.map(|peak| peak.to_string()));
        let cells = [
            Some(row.mode.to_string()),
            if row.fits { peak } else { Some("does not fit".into()) },
            row.needed_budget_bytes.map(|budget| budget.to_string()),
            row.minimum_budget_bytes.map(|budget| budget.to_string()),
            row.peak_bytes.zip(baseline).map(saving),
            row.step_seconds.map(|seconds| format!("{seconds:.3} s")),
            row.final_loss.map(|loss| format!("{loss:.4}")),
            row.validation.map(|validation| validation.describe(accuracy_name)),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
    });
    let header = [
        "mode",
        "measured peak",
        "budget needed",
        "minimum budget",
        "memory saved",
        "step time",
        "final loss",
        "validation",
    ];
    table(header, &[1, 2, 3, 4, 5, 6], cells)
}
