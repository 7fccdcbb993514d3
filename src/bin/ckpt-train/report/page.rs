//! Writes the page.
//!
//! Data is JSON in inert `script` elements, and the code only ever sets it as text. So whatever
//! names a user chose stay text.

use std::io::{self, Write};
use std::path::Path;

use ckpt_train::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::destination::Destination;
use super::{Run, Subject};
use crate::args::Flags;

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

pub(crate) struct Page {
    file: Destination,
    command: &'static str,
    config: String,
    /// One of `compare`'s runs writes only its own part, for `compare` to put in its page.
    partial: bool,
}

impl Page {
    /// `None` if no page is asked for.
    pub(crate) fn open(command: &'static str, config: &Path, flags: &Flags) -> Result<Option<Self>> {
        let file = Destination::open("--report", flags.report.as_deref(), &[config])?;
        let config = config.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(file.map(|file| Self { file, command, config, partial: flags.compared }))
    }

    /// `notes` are sentences for the top of the page, and `results` are some of what the command prints as JSON.
    pub(crate) fn write(
        &self,
        subject: Subject,
        notes: Vec<String>,
        results: Value,
        run: &Run,
    ) -> Result<()> {
        self.write_runs(subject, notes, results, |out| write_data(out, "run", run))
    }

    /// As [`Self::write`], where `runs` copies in the parts that any number of runs have written.
    pub(crate) fn write_runs(
        &self,
        subject: Subject,
        notes: Vec<String>,
        results: Value,
        runs: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        if self.partial {
            return self.file.fill(runs);
        }
        let mut heading = json!({
            "command": self.command, "title": subject.title, "accuracy_name": subject.accuracy_name,
            "config": self.config, "notes": notes,
        });
        // `json!` would copy them, and they can be large.
        heading["results"] = results;
        self.file.fill(|out| {
            writeln!(out, "{}<style>\n{STYLE}</style>", include_str!("assets/head.html"))?;
            writeln!(
                out,
                "<main><noscript>This page needs JavaScript to draw its charts.</noscript></main>"
            )?;
            write_data(out, "heading", &heading)?;
            runs(out)?;
            writeln!(out, "<script>")?;
            SCRIPTS.iter().try_for_each(|script| out.write_all(script.as_bytes()))?;
            writeln!(out, "</script>\n</html>")
        })?;
        self.file.announce();
        Ok(())
    }
}

/// Keeps `<`, which JSON has only inside strings, from ending the element that holds it.
struct Inert;

impl serde_json::ser::Formatter for Inert {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        out.write_all(fragment.replace('<', r"\u003c").as_bytes())
    }
}

fn write_data(out: &mut dyn Write, class: &str, value: &impl Serialize) -> io::Result<()> {
    write!(out, "<script type=\"application/json\" class=\"{class}\">")?;
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, Inert))?;
    writeln!(out, "</script>")
}
