//! `ckpt-train train`

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use super::args::Flags;
use super::interrupt::Interrupt;
use super::job::{self, Job};
use super::keeper::{Keeper, Kept};
use super::log::Log;
use super::outcome::{Outcome, finished};
use super::output::note;
use super::page::Page;
use super::plan;
use super::progress::Progress;
use super::record::Record;
use super::start::Start;
use crate::data::{Prefetch, Split};
use crate::metrics::{self, Entry, Validation};
use crate::trace::Trace;
use crate::{Batch, Metrics, Result, Step, Trainer};

/// A run that ends on this many NaN steps, or has nothing else, has diverged.
const LAST_STEPS: u64 = 3;
/// Unless the config says when, at least this many steps are trained for each batch that is validated.
const STEPS_PER_VALIDATION_BATCH: u64 = 3;

pub(super) fn run(path: &Path, flags: &Flags) -> Result<ExitCode> {
    let interrupt = Interrupt::watch()?;
    let (page, mut job) = (Page::open("train", path, flags)?, Job::open(path, flags)?);
    let mut builder = job.builder(flags)?;
    let mut plan = plan::fitting(&builder, flags)?;

    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let Start { folder, from, continues } = Start::find(&job.config.checkpoint, &name, flags)?;
    let record = Record::of(&job, name.into())?;
    if let Some(saved) = from {
        record.check_continues(&saved.record, &job, &saved.checkpoint)?;
        let (done, place) = (saved.state.progress.steps, saved.checkpoint.path().display());
        if done >= job.steps() && (saved.record.validation.is_some() || job.data.validation_batches() == 0) {
            note(format_args!("note: the run is already finished, at step {done} in {place}"));
            let outcome = finished(&job, &saved, plan, continues)?;
            let status = outcome.print(flags)?;
            if let Some(page) = page {
                let log = folder.as_ref().filter(|_| continues).map(|folder| Log::read(folder.path(), done));
                outcome.draw(&page, &job, None, log.unwrap_or_default().curves)?;
            }
            return Ok(status);
        }
        note(format_args!("resuming from {place}, at step {done} of {}", job.steps()));
        builder = job.resuming(&saved.checkpoint, flags)?;
        builder.schedule = saved.state.schedule().filter(|_| record.plans_like(&saved.record));
        builder.resume = Some(saved.checkpoint);
        plan = builder.clone().plan()?;
    } else {
        (builder, plan) = plan::starting(&mut job, plan, flags)?;
    }
    note(plan::summary(&plan));
    builder.planned = Some(plan);
    let trainer = builder.build()?;
    trainer.notices.iter().for_each(|notice| note(format_args!("note: {notice}")));
    note(format_args!("warm-up: peak {}", trainer.peak()));

    if folder.is_some() {
        interrupt.defer();
    }
    let keeper =
        folder.map(|folder| Keeper::begin(folder, record, (&job, &trainer), continues, flags.overwrite));
    let (keeper, logged) = (keeper.transpose()?, if continues { trainer.progress.steps } else { 0 });
    let log = keeper.as_ref().map(|keeper| Log::in_folder(keeper.path(), logged)).unwrap_or_default();
    let (outcome, trace) = (Outcome::default(), None);
    let mut training = Training { job: &job, flags, trainer, keeper, interrupt, log, outcome, trace };
    training.run()?;
    let (outcome, trace, log) = training.finish();
    let status = outcome.print(flags)?;
    page.map_or(Ok(()), |page| outcome.draw(&page, &job, trace.as_ref(), log.curves)).map(|()| status)
}

struct Training<'a> {
    job: &'a Job,
    flags: &'a Flags,
    trainer: Trainer,
    keeper: Option<Keeper>,
    interrupt: Interrupt,
    log: Log,
    outcome: Outcome,
    /// Of the first step, for the page.
    trace: Option<Trace>,
}

impl Training<'_> {
    /// Steps between validations. By default they fall on saves, so that there is a best one to keep.
    fn validation_period(&self) -> u64 {
        let (config, batches) = (&self.job.config, self.job.data.validation_batches());
        let at_saves = (STEPS_PER_VALIDATION_BATCH * batches).next_multiple_of(config.checkpoint.every);
        let default = if self.keeper.is_some() && batches > 0 { at_saves } else { u64::MAX };
        config.train.validate_every.unwrap_or(default)
    }

    fn run(&mut self) -> Result<()> {
        let (steps, period) = (self.job.steps(), self.validation_period());
        let mut progress = Progress::new(steps);
        while self.trainer.progress.steps < steps && !self.interrupt.is_requested() {
            // One loader at a time: only one batch beyond the current one is planned for.
            let end = steps.min((self.trainer.progress.steps / period + 1).saturating_mul(period));
            self.train_until(end, &mut progress)?;
            if end < steps
                && let Some(validation) = self.validate_and_save(self.is_save_due())?
            {
                progress.note(format_args!("validation at step {end}: {validation}"));
            }
        }
        drop(progress);
        if self.trainer.progress.steps >= steps {
            self.trainer.check_divergence(steps.min(LAST_STEPS) as u32)?;
        }
        self.outcome.validation = self.validate_and_save(true)?;
        self.outcome.interrupted = self.interrupt.is_requested();
        Ok(())
    }

    fn is_save_due(&self) -> bool {
        self.trainer.progress.steps.is_multiple_of(self.job.config.checkpoint.every)
    }

    fn save(&mut self, validation: Option<Validation>) -> Result<()> {
        self.log.sync();
        self.keeper.as_mut().map_or(Ok(()), |keeper| keeper.save(self.job, &self.trainer, validation))
    }

    /// Takes a step and notes it. Gives it with the seconds since `started`.
    fn step(&mut self, batch: &Batch, started: Instant) -> Result<(Step, f64)> {
        let learning_rate = self.job.optimizer().rate(self.trainer.progress.updates);
        let step = if self.flags.report.is_some() && self.trace.is_none() {
            let (step, trace) = self.trainer.profile(batch)?;
            self.trace = Some(trace);
            step
        } else {
            self.trainer.step(batch)?
        };
        let seconds = started.elapsed().as_secs_f64();
        if self.flags.json {
            self.outcome.losses.push(step.loss);
            self.outcome.step_seconds.push(seconds);
        }
        let [loss, gradient_norm] = [step.loss, step.gradient_norm].map(|x| x.is_finite().then_some(x));
        self.log.add(Entry {
            step: self.trainer.progress.steps,
            time: metrics::now(),
            loss,
            learning_rate,
            gradient_norm,
            skipped: step.skipped,
            step_seconds: seconds,
            peak_bytes: self.trainer.peak(),
            validation: None,
        });
        Ok((step, seconds))
    }

    /// Leaves the save at `end` to the caller, who validates first.
    fn train_until(&mut self, end: u64, progress: &mut Progress) -> Result<()> {
        let (data, mut started) = (&self.job.data, Instant::now());
        for batch in Prefetch::new(data.clone(), Split::Train, self.trainer.progress.steps..end) {
            let replans = self.trainer.replans;
            // Data that cannot be read has changed nothing, so the steps before it are worth keeping.
            let batch = batch.or_else(|error| self.save(None).and(Err(error)))?;
            let (step, seconds) = self.step(&job::batch(batch)?, started)?;
            if self.trainer.replans != replans {
                let summary = plan::summary(self.trainer.plan());
                progress.note(format_args!("planned again, as memory was not as predicted\n{summary}"));
            }
            data.notices().into_iter().for_each(|notice| progress.note(format_args!("note: {notice}")));
            progress.step(&self.trainer, step, seconds);
            if self.interrupt.is_requested() {
                break;
            }
            if self.is_save_due() && self.trainer.progress.steps < end {
                self.save(None)?;
            }
            started = Instant::now();
        }
        Ok(())
    }

    /// Saves if that is `due`, if these are the best weights so far, or if validation fails.
    fn validate_and_save(&mut self, due: bool) -> Result<Option<Validation>> {
        let outcome = self.validate();
        let validation = outcome.as_ref().ok().copied().flatten();
        if let Some(validation) = validation {
            self.log.validated(self.trainer.progress.steps, validation);
        }
        let best = self.keeper.as_ref().zip(validation).is_some_and(|(keeper, v)| keeper.would_be_best(v));
        if due || best || outcome.is_err() {
            self.save(validation)?;
        }
        outcome
    }

    /// `None` if there is no validation data, or a signal cut it short.
    fn validate(&mut self) -> Result<Option<Validation>> {
        let (data, mut metrics) = (&self.job.data, Metrics::default());
        if data.validation_batches() == 0 || self.interrupt.is_requested() {
            return Ok(None);
        }
        for batch in Prefetch::new(data.clone(), Split::Validation, 0..data.validation_batches()) {
            if self.interrupt.is_requested() {
                return Ok(None);
            }
            metrics += self.trainer.evaluate(&job::batch(batch?)?)?;
        }
        data.notices().into_iter().for_each(|notice| note(format_args!("note: {notice}")));
        Ok(Some(metrics.into()))
    }

    /// Lets go of the model, which leaves room for writing the page.
    fn finish(self) -> (Outcome, Option<Trace>, Log) {
        let (plan, progress) = (self.trainer.plan(), self.trainer.progress);
        let kept = self.keeper.as_ref().map_or(&[][..], Keeper::kept);
        let name = |kept: &Kept| kept.path.display().to_string();
        let outcome = Outcome {
            steps: progress.steps,
            budget_bytes: plan.budget(),
            predicted_peak_bytes: plan.predicted_peak(),
            peak_bytes: self.trainer.peak(),
            skipped_steps: progress.steps - progress.updates,
            checkpoint: kept.last().map(name),
            best_checkpoint: Kept::best(kept).map(name),
            plan: Some(plan.clone()),
            ..self.outcome
        };
        (outcome, self.trace, self.log)
    }
}
