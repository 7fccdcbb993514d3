//! The rows of `check`'s table.

use ckpt_train::check::Finding;
use serde::Serialize;

use crate::terminal::output::{one_line, table};

const CUDNN: &str = "cuDNN";

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    Operations,
    Layers,
    Training,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub operation: String,
    dtype: &'static str,
    /// `null` in JSON where only one side is a number.
    error: f64,
    tolerance: f64,
    pub passed: bool,
    part: Stage,
    /// Empty on the CPU.
    served_by: Vec<&'static str>,
    /// Why a convolution ran without cuDNN.
    fallback: Option<String>,
    /// Why it failed, unless for its `error`.
    failure: Option<String>,
}

impl Row {
    pub(super) fn of(part: Stage, finding: Finding) -> Self {
        let passed = finding.passed();
        let served = finding.served.unwrap_or_default();
        let servers = [(CUDNN, served.cudnn), ("cuBLAS", served.cublas), ("own kernels", served.kernels)];
        Self {
            operation: finding.operation.into(),
            dtype: finding.dtype.as_str(),
            error: finding.error,
            tolerance: finding.tolerance,
            passed,
            part,
            served_by: servers.into_iter().filter(|&(_, calls)| calls > 0).map(|(name, _)| name).collect(),
            fallback: served.fallback,
            failure: finding.failure,
        }
    }
}

/// Fails the convolutions of each type in which cuDNN took none. It may well decline a few.
pub(super) fn require_cudnn(rows: &mut [Row]) {
    let taken: Vec<&str> =
        rows.iter().filter(|row| row.served_by.contains(&CUDNN)).map(|row| row.dtype).collect();
    for row in rows.iter_mut().filter(|row| row.fallback.is_some() && !taken.contains(&row.dtype)) {
        row.passed = false;
        row.failure.get_or_insert_with(|| {
            "cuDNN took no real layer in this type; install it again, or build with `--features cuda` alone".into()
        });
    }
}

/// The table, and under it the rows' remarks.
pub(super) fn render(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let [error, tolerance] = [row.error, row.tolerance].map(|share| format!("{share:.1e}"));
        let verdict = if row.passed { "ok" } else { "FAILED" };
        [row.operation.clone(), row.dtype.into(), error, tolerance, verdict.into(), row.served_by.join(", ")]
    };
    let served_by = if rows.iter().all(|row| row.served_by.is_empty()) { "" } else { "served by" };
    let header = ["operation", "type", "error", "tolerance", "result", served_by];
    let mut text = table(header, &[2, 3], rows.iter().map(cells));
    for row in rows {
        for remark in row.failure.iter().chain(&row.fallback) {
            text += &format!("\n{} in {}: {}", row.operation, row.dtype, one_line(remark));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use candle_core::DType;

    use super::*;
    use ckpt_train::check::Served;

    fn convolution(dtype: DType, by_cudnn: bool) -> Row {
        let fallback = (!by_cudnn).then(|| "cuDNN declined".into());
        let served =
            Some(Served { kernels: 1, cublas: (!by_cudnn).into(), cudnn: by_cudnn.into(), fallback });
        let finding =
            Finding { operation: "convolution", dtype, error: 0.0, tolerance: 1e-4, failure: None, served };
        Row::of(Stage::Layers, finding)
    }

    #[test]
    fn cudnn_may_decline_some_layers_but_not_all_of_a_type() {
        let mut rows = [(DType::F32, true), (DType::F32, false), (DType::BF16, false)]
            .map(|(dtype, by_cudnn)| convolution(dtype, by_cudnn));
        require_cudnn(&mut rows);
        assert_eq!(rows.each_ref().map(|row| row.passed), [true, true, false]);
        let text = render(&rows);
        for words in
            ["cuDNN, own kernels", "cuBLAS, own kernels", "in f32: cuDNN declined", "in bf16: cuDNN took no"]
        {
            assert!(text.contains(words), "{text}");
        }
    }
}
