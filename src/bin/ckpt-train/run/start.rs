//! Where a run is saved, and what it starts from. Nothing here changes a saved run.

use std::path::{Path, PathBuf};

use ckpt_train::checkpoint::{
    ARCHITECTURE, COMPANIONS, Checkpoint, LABELS, MODEL, OPTIMIZER, RunFolder, STATE, check_unpinned,
    saved_steps,
};
use ckpt_train::{Error, Result, SavedState};

use super::record::Record;
use crate::args::Flags;
use crate::args::usage::warn_if_typed;
use crate::config::Config;
use crate::data::Labels;
use crate::job::runs::{latest, numbered};
use crate::job::weights;
use crate::tasks;
use crate::terminal::output::{note, warn};
use crate::text::shown;

/// A checkpoint whose files are whole.
pub(crate) struct Saved {
    pub checkpoint: Checkpoint,
    pub state: SavedState,
    pub record: Record,
}

impl Saved {
    /// The checkpoint at `path`, or the newest or best whole one of the run there. Only `files` are read.
    pub(crate) fn find(path: &Path, files: &[&str]) -> Result<Self> {
        let checkpoint = Checkpoint::find(path, &[&[STATE], files].concat(), warn)?;
        Ok(Self { state: SavedState::read(&checkpoint)?, record: Record::read(&checkpoint)?, checkpoint })
    }

    /// The run's config under `flags`. The budget that it trained in says nothing of this machine.
    pub(crate) fn config(&self, flags: &Flags) -> Result<Config> {
        // A chat template that the run named is among the checkpoint's files.
        let overrides =
            [vec!["plan.budget=".into(), "model.chat_template=".into()], flags.overrides()].concat();
        let mut config = self.record.config.overridden(&overrides, &tasks::specs())?;
        weights::follow_adapter(&mut config.model, &self.checkpoint)?;
        if config.model.kind.pretrained.is_some() {
            // The checkpoint's own copies, since the folder that the run started from may be gone.
            self.checkpoint.verify(ARCHITECTURE)?;
            for name in COMPANIONS {
                if self.checkpoint.digest(name).is_ok() {
                    self.checkpoint.verify(name)?;
                }
            }
            let path = self.checkpoint.path().join(ARCHITECTURE);
            let path = std::path::absolute(&path).map_err(Error::io(&path))?;
            config.model.config = Some(path.to_string_lossy().into());
            config.model.weights.take_if(|_| !self.checkpoint.is_adapter());
        }
        if config.data.resize != self.record.config.data.resize {
            weights::follow_crop(&mut config)?;
        }
        Ok(config)
    }

    /// The sizes of its labels and a bound on their memory, without reading them.
    pub(crate) fn unread_labels(&self) -> Labels {
        self.record.task.unread_labels(self.checkpoint.digest(LABELS).map_or(0, |digest| digest.bytes))
    }

    fn for_resuming(path: &Path) -> Result<Self> {
        Self::find(path, &[LABELS, MODEL, OPTIMIZER])
    }
}

pub(crate) struct Start {
    /// Absent if nothing is to be saved.
    pub folder: Option<RunFolder>,
    pub from: Option<Saved>,
    /// Whether `from` lies in `folder`, so that the checkpoints up to it belong to this run.
    pub continues: bool,
}

impl Start {
    /// `name` is the config file's stem. The first process has the folder, and tells the others what to start from.
    pub(crate) fn find(config: &Config, name: &str, flags: &Flags) -> Result<Self> {
        let processes = &flags.processes;
        if processes.count() == 1 {
            return Self::choose(config, name, flags);
        }
        let own = processes.is_first().then(|| Self::choose(config, name, flags)).transpose()?;
        let from = own.as_ref().and_then(|start| start.from.as_ref());
        let path = processes.value_of_first(from.map(|saved| saved.checkpoint.path().to_owned()))?;
        if let Some(start) = own {
            return Ok(start);
        }
        let from = path.as_deref().map(Saved::for_resuming).transpose().map_err(|cause| {
            Error::Input(format!(
                "{cause}\nevery process reads the checkpoint, so they must all see its folder"
            ))
        })?;
        Ok(Self { folder: None, from, continues: false })
    }

    fn choose(whole: &Config, name: &str, flags: &Flags) -> Result<Self> {
        let config = &whole.checkpoint;
        if !config.save {
            warn_if_typed(flags, &["overwrite"], "a run with checkpoint.save = false");
        }
        let chosen = config.dir.clone().or_else(|| match flags {
            Flags { resume: true, .. } => latest(name),
            Flags { overwrite: true, .. } => Some(numbered(name, 1)),
            _ => None,
        });
        let busy = "another process is training in this folder; stop it, or set checkpoint.dir";
        let folder = match &chosen {
            _ if !config.save => None,
            Some(path) => Some(RunFolder::claim(path)?.ok_or_else(|| Error::in_file(path, busy))?),
            None => Some(unused(name)?),
        };
        let path = chosen.or(folder.as_ref().map(|folder| folder.path().into())).unwrap_or(numbered(name, 1));
        let holds_a_run = !saved_steps(&path)?.is_empty();

        let from = match &flags.resume_from {
            _ if flags.resume && holds_a_run => Some(Saved::for_resuming(&path)?),
            named => named.as_deref().map(Saved::for_resuming).transpose()?,
        };
        if flags.resume && from.is_none() {
            note(format_args!("{} holds no checkpoint yet, so the run starts afresh", shown(&path)));
        }
        let home = from.as_ref().and_then(|saved| saved.checkpoint.path().canonicalize().ok());
        let is_home = |(_, folder): &(u64, PathBuf)| home.is_some() && folder.canonicalize().ok() == home;
        let continues = saved_steps(&path)?.iter().any(is_home);
        if config.save && holds_a_run && !continues && !flags.overwrite {
            let ways = "pass --resume to continue it or --overwrite to replace it, or set checkpoint.dir";
            return Err(Error::in_file(&path, format!("this folder already holds a run; {ways}")));
        }
        if config.save {
            let last_kept = from.as_ref().filter(|_| continues).map(|saved| saved.state.steps());
            check_replaceable(&path, last_kept, whole)?;
        }
        Ok(Self { folder, from, continues })
    }
}

/// Fails if an adapter, or the new run itself, needs one of the checkpoints in `run` after the step `last_kept`.
fn check_replaceable(run: &Path, last_kept: Option<u64>, config: &Config) -> Result<()> {
    const REMEDY: &str = "set checkpoint.dir to another folder";
    let inputs = [
        ("model.weights", config.model.weights.as_deref()),
        ("model.config", config.model.config.as_deref()),
        ("lora.weights", config.lora.weights.as_deref()),
    ];
    // Only a run that has a checkpoint of its own can do without what it started from.
    let inputs = inputs.map(|(key, name)| (key, name.filter(|_| last_kept.is_none()).and_then(real_place)));
    for (_, folder) in saved_steps(run)?.into_iter().filter(|saved| Some(saved.0) > last_kept) {
        if Checkpoint::find(&folder, &[MODEL], drop).is_ok() {
            check_unpinned(&folder, REMEDY)?;
        }
        let real = folder.canonicalize().map_err(Error::io(&folder))?;
        if let Some((key, _)) =
            inputs.iter().find(|input| input.1.as_ref().is_some_and(|it| it.starts_with(&real)))
        {
            let cause =
                format!("the new run starts from this checkpoint ({key}), which --overwrite would delete");
            return Err(Error::in_file(&folder, format!("{cause}; {REMEDY}")));
        }
    }
    Ok(())
}

/// The file or folder that `name` stands for, without links. A run stands for one of its checkpoints.
fn real_place(name: &str) -> Option<PathBuf> {
    let checkpoint = Checkpoint::find(name.as_ref(), &[], drop).ok();
    checkpoint.as_ref().map_or(name.as_ref(), Checkpoint::path).canonicalize().ok()
}

/// The first default folder with no run in it, saved or starting.
fn unused(name: &str) -> Result<RunFolder> {
    let mut number = 1;
    loop {
        match RunFolder::claim(&numbered(name, number))? {
            Some(folder) if saved_steps(folder.path())?.is_empty() => return Ok(folder),
            _ => number += 1,
        }
    }
}
