//! `ckpt-train predict` and `ckpt-train chat`

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::Path;

use ckpt_train::{Error, Result};

use crate::args::usage::warn_if_typed;
use crate::args::{Flags, Question, Sampling};
use crate::config::{DataKind, Example};
use crate::prediction::{Chat, Format, Inputs, Request, source};
use crate::text::shown;
use crate::{tasks, text};

/// A conversation, whose turns are the lines of standard input.
pub(super) fn chat(path: &Path, system: Option<String>, sampling: Sampling, flags: &Flags) -> Result<()> {
    let (inputs, top) = (Vec::new(), NonZeroUsize::MIN);
    run(path, Question { inputs, top, csv: false, chat: true, system, sampling, keeps_history: true }, flags)
}

pub(crate) fn run(path: &Path, question: Question, flags: &Flags) -> Result<()> {
    let format = match (question.csv, flags.json) {
        (true, true) => {
            return Err(Error::Input("--csv and --json both go to standard output; give one".into()));
        }
        (true, false) => Format::Csv,
        (false, true) => Format::Json,
        (false, false) => Format::Text,
    };
    let request = source::open(path, flags)?;
    let spec = request.config.model.kind;
    if question.chat && !spec.data_kinds.contains(&DataKind::Chat) {
        return Err(Error::in_file(path, format!("only a causal-lm can chat, and this is a {spec}")));
    }
    let kind = tasks::of(&request.config);
    let (unused, model): (&[&str], _) = match spec.example {
        Example::Image | Example::Labelled => (&["length", "temperature", "top_p"], "a classifier"),
        Example::Text => (&["top"], "a language model"),
        Example::Pair => (&["top", "length", "temperature", "top_p"], "a seq2seq"),
    };
    warn_if_typed(flags, unused, model);
    let takes_texts = request.task.example() != Example::Image;
    if takes_texts {
        refuse_paths(&question.inputs)?;
    }
    // The run's own encoding is that of its files, and says nothing of what is typed or piped now.
    let is_named = flags.overrides().iter().any(|setting| setting.trim_start().starts_with("data.encoding"));
    let label = request.config.data.encoding.as_deref().filter(|_| is_named);
    let encoding = (takes_texts || is_named).then(|| text::encoding(label));
    let Question { inputs, top, chat, system, sampling, keeps_history, .. } = question;
    let chat = chat.then_some(Chat { system, keeps_history });
    let request = Request { format, top: top.get(), sampling, chat, ..request };
    kind.predict(&request, Inputs::new(inputs, encoding))
}

/// The answer would be to the name, and not to what it holds. A bare word may name a file by chance, so it passes.
fn refuse_paths(texts: &[OsString]) -> Result<()> {
    let is_path = |text: &&Path| {
        let is_bare = text.extension().is_none() && !text.to_string_lossy().contains(std::path::is_separator);
        !is_bare && text.file_name().is_some() && text.exists()
    };
    let Some(path) = texts.iter().map(Path::new).find(is_path) else { return Ok(()) };
    Err(Error::Input(format!(
        "`{}` is a file or a folder, but this model takes texts; give them one a line on standard input, as with `< FILE`",
        shown(path)
    )))
}
