//! The page of `--report`: one HTML file with its styles, its code and its data inside.
//!
//! Data is JSON in inert `script` elements, and the code only ever sets it as text. So whatever
//! names a user chose stay text.

mod curve;
pub(crate) mod destination;
pub(crate) mod page;

use std::io::{Result, Write};

use serde::Serialize;

use ckpt_train::Plan;
use ckpt_train::trace::{PhaseMemory, Trace};
pub(crate) use curve::Curves;
use curve::Point;

const STYLE: &str = include_str!("assets/page.css");
/// They share one scope, and the last starts the page.
const SCRIPTS: [&str; 6] = [
    include_str!("assets/dom.js"),
    include_str!("assets/charts.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/tables.js"),
    include_str!("assets/evaluation.js"),
    include_str!("assets/page.js"),
];

/// One plan and its step. `assets/types.d.ts` describes what the page reads of it.
#[derive(Serialize)]
pub(crate) struct Run<'a> {
    pub plan: &'a Plan,
    /// Whether the trace is of a real step rather than a prediction.
    pub measured: bool,
    pub trace: Option<&'a Trace>,
    /// The phases of each step that was profiled.
    pub steps: &'a [Vec<PhaseMemory>],
    pub losses: Vec<Point>,
    pub validation_losses: Vec<Point>,
}

impl<'a> Run<'a> {
    pub(crate) fn new(plan: &'a Plan, trace: Option<&'a Trace>, measured: bool) -> Self {
        Self { plan, measured, trace, steps: &[], losses: Vec::new(), validation_losses: Vec::new() }
    }

    pub(crate) fn write(&self, out: &mut dyn Write) -> Result<()> {
        data(out, "run", self)
    }
}

impl Curves {
    /// `run`, with these as its losses.
    pub(crate) fn onto(self, run: Run) -> Run {
        let [losses, validation_losses] = self.into_points();
        Run { losses, validation_losses, ..run }
    }
}

/// Keeps `<`, which JSON has only inside strings, from ending the element that holds it.
struct Inert<'a>(&'a mut dyn Write);

impl Write for Inert<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        for (index, piece) in bytes.split(|&byte| byte == b'<').enumerate() {
            self.0.write_all(if index > 0 { br"\u003c" } else { b"" })?;
            self.0.write_all(piece)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> Result<()> {
        self.0.flush()
    }
}

fn data(out: &mut dyn Write, class: &str, value: &impl Serialize) -> Result<()> {
    write!(out, "<script type=\"application/json\" class=\"{class}\">")?;
    serde_json::to_writer(Inert(out), value)?;
    writeln!(out, "</script>")
}

/// What is trained.
#[derive(Serialize)]
pub(crate) struct Subject {
    pub title: String,
    /// What this kind of model's accuracy is called.
    pub accuracy_name: &'static str,
}

/// What the page says above its runs.
#[derive(Serialize)]
pub(crate) struct Heading {
    pub command: &'static str,
    #[serde(flatten)]
    pub subject: Subject,
    pub config: String,
    /// Sentences.
    pub notes: Vec<String>,
    /// Some of what the command prints as JSON.
    pub results: serde_json::Value,
}

/// Writes the page, whose `runs` are each written by [`Run::write`].
pub(crate) fn write(
    out: &mut dyn Write,
    heading: &Heading,
    runs: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    writeln!(out, "{}<style>\n{STYLE}</style>", include_str!("assets/head.html"))?;
    writeln!(out, "<main><noscript>This page needs JavaScript to draw its charts.</noscript></main>")?;
    data(out, "heading", heading)?;
    runs(out)?;
    writeln!(out, "<script>")?;
    SCRIPTS.iter().try_for_each(|script| out.write_all(script.as_bytes()))?;
    writeln!(out, "</script>\n</html>")
}
