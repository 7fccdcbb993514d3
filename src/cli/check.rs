//! `ckpt-train check`: whether a device computes what the CPU does.

use std::process::ExitCode;

use candle_core::{DType, Device};
use serde::Serialize;

use super::args::Flags;
use super::output::{note, print, print_json, table};
use super::status;
use crate::backend::check::{ROUNDS, compare};
use crate::ops::{Backend, CASES};
use crate::{Result, device};

#[derive(Serialize)]
struct Row {
    operation: &'static str,
    dtype: &'static str,
    /// `null` in JSON where only one side is a number.
    error: f64,
    tolerance: f64,
    passed: bool,
}

pub(super) fn run(flags: &Flags) -> Result<ExitCode> {
    let device = device::select(&flags.device)?;
    let name = device::name(&device);
    let subject = Backend::tuned(&device)?;
    let (against, reference) = match device {
        Device::Cpu => ("the portable forms", Backend::portable()),
        _ => ("the CPU", Backend::tuned(&Device::Cpu)?),
    };
    // A GPU that prefers f16 has no bf16.
    let mut dtypes = vec![DType::F32, subject.kernels().best_half(), DType::F16];
    dtypes.dedup();
    note(format_args!("checking {name} against {against}"));
    let rows: Vec<Row> = compare(CASES, &subject, &reference, &dtypes, ROUNDS)?
        .into_iter()
        .map(|finding| Row {
            operation: finding.operation,
            dtype: finding.dtype.as_str(),
            error: finding.error,
            tolerance: finding.tolerance,
            passed: finding.passed(),
        })
        .collect();
    let count = rows.len();
    let failures = rows.iter().filter(|row| !row.passed).count();
    if flags.json {
        print_json(&serde_json::json!({ "device": name, "passed": failures == 0, "checks": rows }))?;
    } else {
        print(render(&rows))?;
    }
    if failures == 0 {
        note(format_args!("all {count} checks passed"));
        return Ok(ExitCode::SUCCESS);
    }
    note(format_args!(
        "error: {failures} of {count} checks failed on {name}; do not train on it, and report these results \
         with the names of the device and its driver"
    ));
    Ok(status::FAILED.into())
}

fn render(rows: &[Row]) -> String {
    let cells = rows.iter().map(|row| {
        let [error, tolerance] = [row.error, row.tolerance].map(|share| format!("{share:.1e}"));
        let verdict = if row.passed { "ok" } else { "FAILED" };
        [row.operation.into(), row.dtype.into(), error, tolerance, verdict.into()]
    });
    table(["operation", "type", "error", "tolerance", "result"], &[2, 3], cells)
}
