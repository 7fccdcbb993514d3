//! `ckpt-train check`: whether a device computes what the CPU does.

mod row;
mod training;

use std::process::ExitCode;

use ckpt_train::Result;
use ckpt_train::check::{Check, Finding};

use self::row::{Row, Stage, render};
use crate::args::Flags;
use crate::job::device;
use crate::terminal::output::{note, print, print_json, say};
use crate::terminal::status;

/// If `quick`, only the operations' random cases are run.
pub(crate) fn run(quick: bool, flags: &Flags) -> Result<ExitCode> {
    let device = device::select(&flags.device)?;
    let name = device::name(&device);
    let check = Check::new(&device)?;
    check.notices().iter().for_each(note);
    let rows_of =
        |part, findings: Vec<Finding>| findings.into_iter().map(move |finding| Row::of(part, finding));

    let against = if device.is_cpu() { "the portable forms" } else { "the CPU" };
    say(format_args!("checking {name} against {against}"));
    let mut rows: Vec<Row> = rows_of(Stage::Operations, check.operations()).collect();
    // The rest is about a GPU's libraries and its driver.
    if !quick && !device.is_cpu() {
        say("checking real layers' shapes");
        let mut layers: Vec<Row> = rows_of(Stage::Layers, check.layers()).collect();
        row::require_cudnn(&mut layers);
        rows.extend(layers);
        say("checking a few training steps of each kind of model");
        rows.extend(training::rows(&device, check.half()));
    }
    report(&rows, &name, flags)
}

fn report(rows: &[Row], device: &str, flags: &Flags) -> Result<ExitCode> {
    let count = rows.len();
    let failures = rows.iter().filter(|row| !row.passed).count();
    if flags.json {
        print_json(&serde_json::json!({ "device": device, "passed": failures == 0, "checks": rows }))?;
    } else {
        print(render(rows))?;
    }
    if failures == 0 {
        say(format_args!("all {count} checks passed"));
        return Ok(ExitCode::SUCCESS);
    }
    say(format_args!(
        "error: {failures} of {count} checks failed on {device}; do not train on it, and report these results \
         with the names of the device and its driver"
    ));
    Ok(status::FAILED.into())
}
