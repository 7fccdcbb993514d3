//! A recurrent layer is a run of blocks, each over a *span* of time steps.

use std::ops::Range;

use ckpt_train::{Context, Error, Result, Value};

/// Spans of about √length steps: long enough for efficient products, and many enough to recompute.
pub(super) fn spans(length: usize) -> Vec<Range<usize>> {
    let count = length.isqrt().max(1);
    (0..count).map(|index| length * index / count..length * (index + 1) / count).collect()
}

/// Fails if time-major `ids` go on past the `length` that the spans were laid out for.
pub(super) fn check_length(ids: &Value, length: usize) -> Result<()> {
    match *ids.dims() {
        [steps, _] if steps <= length => Ok(()),
        _ => Err(Error::Model(format!("the model takes [T,B] ids with T up to {length}, not {ids:?}"))),
    }
}

/// The rows of time-major `ids` that lie in `span`.
pub(super) fn within(cx: &mut Context, ids: Value, span: &Range<usize>) -> Result<Value> {
    let length = ids.dims()[0];
    cx.narrow(ids, span.start.min(length)..span.end.min(length))
}
