//! `ckpt-train train`: plans a run, and starts or resumes it.

use std::path::Path;
use std::process::ExitCode;

use super::args::Flags;
use super::interrupt::Interrupt;
use super::job::Job;
use super::launching;
use super::log::Log;
use super::outcome::finished;
use super::output::note;
use super::overview::Overview;
use super::page::Page;
use super::patience::Patience;
use super::plan;
use super::record::Record;
use super::retention::Retention;
use super::start::{Saved, Start};
use super::training::Training;
use crate::Result;
use crate::error::shown;

pub(super) fn run(path: &Path, flags: &Flags) -> Result<ExitCode> {
    let interrupt = Interrupt::watch()?;
    let page = if flags.processes.is_first() { Page::open("train", path, flags)? } else { None };
    let mut job = Job::open(path, flags)?;
    launching::agree_on_config(&job)?;
    let mut patience = Patience::new(&job.config, &job.data)?;
    patience.notice(job.steps()).iter().for_each(|notice| note(format_args!("note: {notice}")));
    let first_plan = plan::fitting(&job, flags)?;
    launching::agree_on_data(&job)?;

    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let Start { folder, from, continues } = Start::find(&job.config, &name, flags)?;
    let record = Record::of(&job, name.into(), from.as_ref().map(|saved| &saved.record))?;
    let (mut builder, plan) = match &from {
        None => plan::starting(&mut job, first_plan, flags)?,
        Some(saved) => {
            record.check_continues(&saved.record, &job, &saved.checkpoint)?;
            let done = saved.state.progress.steps;
            let place = shown(saved.checkpoint.path());
            patience.resume(saved.record.streak, done, saved.record.validation);
            if is_finished(&job, saved, &patience) {
                note(format_args!("note: the run is already finished, at step {done} in {place}"));
                let outcome = finished(&job, saved, first_plan, continues)?;
                let status = outcome.print(job.accuracy(), flags)?;
                if let Some(page) = page {
                    let log = folder.filter(|_| continues).map(|folder| Log::read(folder.path(), done));
                    outcome.draw(&page, &job, None, log.unwrap_or_default().curves)?;
                }
                return Ok(status);
            }
            note(format_args!("resuming from {place}, at step {done} of {}", job.steps()));
            let mut builder = job.resuming(&saved.checkpoint, flags)?;
            let suits = record.plans_like(&saved.record) && saved.state.processes() == job.processes.count();
            builder.settings.schedule = saved.state.schedule().filter(|_| suits);
            builder.launch.start.checkpoint = Some(saved.checkpoint.clone());
            let plan = builder.clone().plan()?;
            (builder, plan)
        }
    };
    note(Overview::of(&job, &plan));
    note(plan::summary(&plan));
    builder.launch.planned = Some(plan);
    let mut trainer = super::progress::build(builder)?;
    let lacks_validation = from.is_some_and(|saved| saved.record.validation.is_none());
    trainer.take_notices().into_iter().for_each(|notice| note(format_args!("note: {notice}")));
    if job.config.checkpoint.save {
        interrupt.defer();
    }
    note(format_args!("warm-up: peak {}", job.processes.most(trainer.peak())?));

    let begin = |folder| Retention::begin(folder, record, &job, &trainer, continues, flags.overwrite);
    let retention = job.processes.together(|| folder.map(begin).transpose())?;
    let logged = if continues { trainer.progress.steps } else { 0 };
    let log =
        retention.as_ref().map(|retention| Log::in_folder(retention.path(), logged)).unwrap_or_default();
    let mut training = Training::new(&job, flags, trainer, retention, interrupt, log, patience);
    training.run(lacks_validation)?;
    let (outcome, trace, log) = training.finish()?;
    let status = outcome.print(job.accuracy(), flags)?;
    if let Some(page) = page {
        outcome.draw(&page, &job, trace.as_ref(), log.curves)?;
    }
    Ok(status)
}

fn is_finished(job: &Job, saved: &Saved, patience: &Patience) -> bool {
    let is_validated = saved.record.validation.is_some() || job.data.validation_batches() == 0;
    (saved.state.progress.steps >= job.steps() || patience.has_run_out()) && is_validated
}
