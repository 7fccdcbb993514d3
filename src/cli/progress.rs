//! Progress on standard error: a bar on a terminal, and a plain line now and then elsewhere.

use std::cell::Cell;
use std::fmt::Display;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::output::{is_muted, note, printable};
use crate::{Bytes, Result, Step, Trainer, TrainerBuilder};

const LINE_EVERY: Duration = Duration::from_secs(5);

/// `None` unless standard error is a terminal that this process may write on.
fn bar(total: u64) -> Option<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:16} {wide_msg}").ok();
    let bar = style.map(|style| ProgressBar::new(total).with_style(style));
    bar.filter(|bar| std::io::stderr().is_terminal() && !bar.is_hidden() && !is_muted())
}

/// Builds the trainer, and shows how far its warm-up has come.
pub(super) fn build(builder: TrainerBuilder) -> Result<Trainer> {
    let bar = bar(100);
    let shown = bar.clone();
    let last_line = Cell::new(Instant::now());
    let show = move |share: f64| {
        let percent = (100.0 * share) as u64;
        let line = format!("warm-up: {percent}%");
        if let Some(bar) = &shown {
            bar.set_message(line);
            bar.set_position(percent);
        } else if percent < 100 && last_line.get().elapsed() >= LINE_EVERY {
            note(line);
            last_line.set(Instant::now());
        }
    };
    let trainer = builder.on_warm_up(show).build();
    bar.inspect(ProgressBar::finish_and_clear);
    trainer
}

pub(super) struct Progress {
    bar: Option<ProgressBar>,
    total: u64,
    last_line: Option<Instant>,
    /// A moving average of a step's seconds.
    pace: Option<f64>,
}

impl Progress {
    pub(super) fn new(total: u64) -> Self {
        Self { bar: bar(total), total, last_line: None, pace: None }
    }

    /// Shows the step that `trainer` has just taken, and the `peak` so far.
    pub(super) fn step(&mut self, trainer: &Trainer, step: Step, seconds: f64, peak: Bytes) {
        let done = trainer.progress.steps;
        let pace = self.pace.map_or(seconds, |pace| 0.9 * pace + 0.1 * seconds);
        self.pace = Some(pace);
        let line_due = done == self.total || self.last_line.is_none_or(|last| last.elapsed() >= LINE_EVERY);
        if self.bar.is_none() && !line_due {
            return;
        }
        let left =
            Duration::try_from_secs_f64(pace * (self.total - done) as f64).unwrap_or(Duration::MAX / 4);
        let line = format!(
            "{done}/{}  loss {:.4}  {pace:.2} s/step  {:#} left  peak {} of {}{}",
            self.total,
            step.loss,
            HumanDuration(left),
            peak.whole_mib(),
            trainer.plan().budget().whole_mib(),
            if step.skipped { "  (skipped: not finite)" } else { "" }
        );
        if let Some(bar) = &self.bar {
            bar.set_message(line);
            bar.set_position(done);
        } else {
            note(format_args!("step {line}"));
            self.last_line = Some(Instant::now());
        }
    }

    /// A line that stays, above the bar.
    pub(super) fn note(&self, line: impl Display) {
        match &self.bar {
            Some(bar) => bar.println(printable(line)),
            None => note(line),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.abandon();
            note("");
        }
    }
}
