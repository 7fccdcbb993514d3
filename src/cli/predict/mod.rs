//! `ckpt-train predict`

mod answers;
mod classify;
mod generate;
mod inputs;
mod loading;
mod translate;

use std::ffi::OsString;
use std::path::Path;

use self::inputs::Inputs;
use self::loading::Loading;
use super::args::{Flags, Sampling};
use super::job;
use super::start::Saved;
use super::usage::warn_if_typed;
use crate::checkpoint::{LABELS, MODEL};
use crate::data::Task;
use crate::{Result, device};

pub(super) fn run(
    path: &Path,
    inputs: Vec<OsString>,
    top: usize,
    sampling: Sampling,
    flags: &Flags,
) -> Result<()> {
    let saved = Saved::find(path, &[LABELS, MODEL])?;
    let config = saved.config(flags)?;
    let loading = Loading { saved, config, device: device::select(&flags.device)?, is_json: flags.json };
    let Loading { saved, config, .. } = &loading;
    let inputs = Inputs::new(inputs);
    match saved.record.task {
        Task::Images { classes, height, width, .. } => {
            warn_if_typed(flags, &["length", "temperature"], "a classifier");
            let size = config.data.image_size.unwrap_or([height, width]);
            classify::run(&loading, inputs, classes, size, top)
        }
        Task::Text { vocab, .. } => {
            warn_if_typed(flags, &["top"], "a language model");
            generate::run(&loading, inputs, vocab, sampling)
        }
        Task::Sequences { source_vocab, target_vocab, source_length, target_length } => {
            warn_if_typed(flags, &["top", "length", "temperature"], "a seq2seq");
            let max_length = config.data.max_length;
            let is_changed = max_length != saved.record.config.data.max_length;
            let lengths = if is_changed { [max_length; 2] } else { [source_length, target_length] };
            translate::run(&loading, inputs, job::seq2seq(config, [source_vocab, target_vocab], lengths))
        }
    }
}
