//! The Chrome trace format: nested spans of steps, phases, blocks and layers, and counters of memory.

use std::io::{Result, Write};

use serde_json::{Map, Value, json};

use super::{Slice, Trace};

/// Writes steps one after another, holding none.
pub struct Chrome<W> {
    out: W,
    /// Where the next step starts, in microseconds. Whole ones, so that no reader's rounding breaks the nesting.
    offset: u64,
}

impl<W: Write> Chrome<W> {
    /// Writes the start of the file.
    pub fn begin(mut out: W) -> Result<Self> {
        let process =
            json!({ "ph": "M", "pid": 1, "name": "process_name", "args": { "name": "ckpt-train" } });
        write!(out, "{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{process}")?;
        Ok(Self { out, offset: 0 })
    }

    fn time(&self, seconds: f64) -> u64 {
        self.offset + (seconds * 1e6).round() as u64
    }

    fn event(&mut self, kind: &str, name: &str, time: u64, mut event: Value) -> Result<()> {
        for (key, value) in [("ph", json!(kind)), ("name", json!(name)), ("ts", json!(time))] {
            event[key] = value;
        }
        (event["pid"], event["tid"]) = (1.into(), 1.into());
        write!(self.out, ",\n{event}")
    }

    fn span(&mut self, category: &str, name: &str, slices: &[Slice]) -> Result<()> {
        let (Some(first), Some(last)) = (slices.first(), slices.last()) else { return Ok(()) };
        let start = self.time(first.start_seconds);
        let end = self.time(last.start_seconds + last.seconds);
        let peak = slices.iter().map(|slice| slice.total_bytes).max();
        let details = json!({ "cat": category, "dur": end - start, "args": { "peak_bytes": peak } });
        self.event("X", name, start, details)
    }

    /// Writes one more step.
    pub fn add(&mut self, name: &str, trace: &Trace) -> Result<()> {
        self.span("step", name, &trace.timeline)?;
        for phase in trace.timeline.chunk_by(|a, b| (a.phase, a.recomputed) == (b.phase, b.recomputed)) {
            let name = if phase[0].recomputed { "recomputation".into() } else { phase[0].phase.to_string() };
            self.span("phase", &name, phase)?;
            for block in phase.chunk_by(|a, b| a.block == b.block) {
                trace.place(&block[0]).0.map_or(Ok(()), |named| self.span("block", &named.name, block))?;
                block.iter().try_for_each(|slice| self.slice(trace, slice))?;
            }
        }
        self.offset = self.time(trace.timeline.last().map_or(0.0, |last| last.start_seconds + last.seconds));
        Ok(())
    }

    fn slice(&mut self, trace: &Trace, slice: &Slice) -> Result<()> {
        if let (_, Some(layer)) = trace.place(slice) {
            self.span("layer", &layer.label(), std::slice::from_ref(slice))?;
        }
        let parts = slice.categories.parts().map(|(name, bytes)| (name.to_owned(), json!(bytes)));
        let time = self.time(slice.start_seconds);
        self.event("C", "memory", time, json!({ "args": Map::from_iter(parts) }))?;
        self.event("C", "allocated", time, json!({ "args": { "bytes": slice.total_bytes } }))
    }

    /// Writes the end of the file.
    pub fn end(mut self) -> Result<()> {
        self.out.write_all(b"\n]}\n").and_then(|()| self.out.flush())
    }
}
