//! `ckpt-train predict`

use std::ffi::OsString;
use std::path::Path;

use super::args::{Flags, Sampling};
use super::output::note;
use super::prediction::{Inputs, Request};
use super::start::Saved;
use super::tasks;
use super::usage::warn_if_typed;
use crate::checkpoint::{LABELS, MODEL};
use crate::config::Pretrained;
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
    let device = device::select(&flags.device)?;
    let task = saved.record.task;
    if task.example() != config.model.kind.example {
        return Err(config.model.kind.other_checkpoint());
    }
    let kind = tasks::of(&config);
    let unused = kind.unused_flags();
    warn_if_typed(flags, unused.ids, unused.model);

    let pretrained = Pretrained::of(&config.model)?;
    for notice in pretrained.iter().flat_map(|model| &model.notices) {
        note(format_args!("note: {notice}"));
    }
    let request = Request {
        checkpoint: &saved.checkpoint,
        task,
        trained_with: &saved.record.config,
        config,
        pretrained,
        label_parsing: saved.label_parsing(),
        device,
        is_json: flags.json,
        top,
        length: sampling.length,
        temperature: sampling.temperature,
    };
    kind.predict(&request, Inputs::new(inputs))
}
