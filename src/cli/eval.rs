//! `ckpt-train eval`

use std::path::Path;

use super::args::Flags;
use super::job::Job;
use super::judging::{ClassReport, Confusion, Evaluation, Figures, Translations};
use super::output::{note, print, print_json};
use super::page::Page;
use super::prediction::{TEXTS_AT_ONCE, Translator};
use super::start::Saved;
use super::tuning;
use crate::autograd::Guesses;
use crate::checkpoint::{LABELS, MODEL};
use crate::data::{Allowance, Data, Prefetch, Split};
use crate::engine::{Precision, Schedule};
use crate::metrics::Validation;
use crate::train::{ForwardPass, Inference, Limits, Part};
use crate::{Batch, Bytes, Error, Metrics, Mode, Result, device};

pub(super) fn run(path: &Path, flags: &Flags) -> Result<()> {
    let page = Page::open("eval", path, flags)?;
    let saved = Saved::find(path, &[LABELS, MODEL])?;
    let job = open(&saved, flags)?;
    if job.data.validation_batches() == 0 {
        let cause = "this run has no validation data; name some with --set data.validation=PATH";
        return Err(Error::in_file(path, cause));
    }
    let evaluation = Evaluator::new(&saved, &job)?.evaluate()?;
    if let Some(warning) = evaluation.figures.validation.warning() {
        note(format_args!("warning: {warning}"));
    }
    evaluation.notices().iter().for_each(|notice| note(format_args!("note: {notice}")));
    if flags.json { print_json(&evaluation) } else { print(evaluation.text(job.accuracy().name)) }?;
    page.map_or(Ok(()), |page| evaluation.draw(&page, job.subject()))
}

fn open(saved: &Saved, flags: &Flags) -> Result<Job> {
    let config = saved.config(flags)?;
    let device = device::select(&flags.device)?;
    let allowance = Allowance::new(config.plan.budget(), device.is_cpu());
    let has_room = allowance.admits(saved.label_parsing().bytes.get());
    let labels = if has_room { saved.labels()? } else { saved.unread_labels() };
    let data = Data::open_validation(&config, saved.record.task, labels, allowance)?;
    if !saved.record.rows_have_start {
        data.omit_start_tokens();
    }
    Ok(Job::new(data, config, device))
}

struct Evaluator<'a> {
    saved: &'a Saved,
    job: &'a Job,
    /// The run's own precisions give the figures that it reported, in no more memory than it took.
    trained: Option<Schedule>,
    translator: Option<Box<dyn Translator>>,
}

impl<'a> Evaluator<'a> {
    fn new(saved: &'a Saved, job: &'a Job) -> Result<Self> {
        let mut trained = saved.state.schedule();
        if matches!(job.config.plan.mode, Mode::Baseline | Mode::Checkpoint) {
            trained.iter_mut().for_each(|schedule| schedule.precisions.fill(Precision::F32));
        }
        Ok(Self { saved, job, trained, translator: job.translator()? })
    }

    fn classifies(&self) -> bool {
        self.job.data.task().example().has_class()
    }

    /// No more than the run had room for.
    fn translated_rows(&self) -> usize {
        let micro_rows = self.trained.as_ref().and_then(|schedule| schedule.micro_rows);
        TEXTS_AT_ONCE.min(micro_rows.unwrap_or(usize::MAX)).min(self.job.rows).max(1)
    }

    /// What the scores take of the host's memory, while they are gathered and shown.
    fn scoring(&self) -> Part {
        let data = &self.job.data;
        let [classes, _] = data.task().sizes();
        let [_, examples] = data.examples();
        let bytes = if self.classifies() {
            Guesses::bytes(classes, self.job.rows)
                + Confusion::bytes(classes, examples)
                + ClassReport::bytes(classes)
        } else if self.translator.is_some() {
            Translations::bytes(data, self.translated_rows())
        } else {
            Bytes::default()
        };
        Part::new("scores", bytes)
    }

    /// With the index of the pass that takes the loss. A translator's passes come before it.
    fn load(&self) -> Result<(Inference, usize)> {
        let Self { saved, job, .. } = *self;
        let mut passes = match &self.translator {
            Some(translator) => translator.forward_passes(self.translated_rows())?,
            None => Vec::new(),
        };
        let loss_pass = passes.len();
        passes.push(ForwardPass::new(job.model()?, Batch::shaped(&job.inputs())?).like(self.trained.clone()));
        let scoring = self.scoring();
        let mut host = job.data.host_use().or_opening_with(saved.label_parsing());
        host.running.push(scoring);
        let limits = Limits {
            device: &job.device,
            budget: job.config.plan.budget(),
            offload: tuning::leave(&job.config),
            reserve: job.reserve() + scoring.bytes,
            host,
            remedy: Some("a smaller batch, with --set data.batch_size=N"),
        };
        let inference = tuning::load(&saved.checkpoint, &job.config, passes, &limits)?;
        saved.checkpoint.release();
        Ok((inference, loss_pass))
    }

    fn evaluate(&self) -> Result<Evaluation<'a>> {
        let job = self.job;
        let data = &*job.data;
        let report_notices =
            || data.notices().into_iter().for_each(|notice| note(format_args!("note: {notice}")));
        report_notices();
        let (inference, loss_pass) = self.load()?;

        let mut metrics = Metrics::default();
        let mut confusion = Confusion::default();
        let mut translations =
            self.translator.as_deref().map(|model| Translations::new(data, model, self.translated_rows()));
        for batch in Prefetch::new(job.data.clone(), Split::Validation, 0..data.validation_batches()) {
            let batch = batch?;
            if let Some(translations) = &mut translations {
                translations.add(&inference, &batch)?;
            }
            let batch = job.batch(batch)?;
            let guesses = self.classifies().then(Guesses::default);
            metrics += inference.run_guessing(loss_pass, &batch, guesses.as_ref())?.1;
            if let Some(guesses) = guesses {
                let [actual, predicted] = guesses.into_lists();
                confusion.add(&actual, &predicted);
            }
            report_notices();
        }

        let [_, examples] = data.examples();
        let classes = self.classifies().then(|| ClassReport::new(confusion, data.labels()));
        let figures = Figures {
            checkpoint: self.saved.checkpoint.path().display().to_string(),
            examples,
            validation: Validation::from(metrics),
            accuracy_per: job.accuracy().per,
            perplexity: (!self.classifies()).then(|| metrics.loss().exp()),
            translation: translations.as_ref().map(Translations::scores),
            budget_bytes: inference.budget,
            predicted_peak_bytes: inference.predicted_peak,
            peak_bytes: inference.peak(),
        };
        Ok(Evaluation { figures, classes })
    }
}
