//! A trainer to and from a checkpoint.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Trainer;
use super::state::State;
use crate::autograd::Role;
use crate::checkpoint::{self, Checkpoint, Content, Draft, RunFolder, StoredTensors, Weights, saved_steps};
use crate::ops::Array;
use crate::random::Key;
use crate::{Bytes, Error, Result};

impl Trainer {
    /// How many steps have been taken, those before a resume and those that were skipped included.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// Saves all that [`TrainerBuilder::resume`](crate::TrainerBuilder::resume) needs in a new folder
    /// inside `run`, named after the step, and gives its path. It appears whole or not at all.
    pub fn save_checkpoint(&self, run: impl AsRef<Path>) -> Result<PathBuf> {
        let run = run.as_ref();
        let step = self.progress.steps;
        let folder =
            RunFolder::claim(run)?.ok_or_else(|| Error::in_file(run, "another process is saving here"))?;
        if saved_steps(run)?.iter().any(|saved| saved.0 == step) {
            folder.set_aside(step, "superseded")?;
        }
        let mut draft = folder.draft(step)?;
        self.save(&mut draft, &())?;
        draft.commit()
    }

    /// The optimizer's state and any carried state, under the names that it is saved by.
    fn named_moments(&self) -> impl Iterator<Item = (String, &Array)> {
        self.store.parameters.iter().flat_map(|(parameter, declared)| {
            let moments = ["first_moment", "second_moment"].into_iter().zip(self.moments.of(parameter));
            let carried = (declared.role == Role::Carried).then(|| self.store.array(parameter));
            let all = moments.chain([("carried", carried)]);
            all.filter_map(|(kind, array)| Some((format!("{}.{kind}", declared.name), array?)))
        })
    }

    /// What the weights and the optimizer's state take on disk, headers aside.
    pub(crate) fn saved_bytes(&self) -> [Bytes; 2] {
        let weights =
            self.store.parameters.iter().map(|entry| self.store.array(entry.0).bytes()).sum::<usize>();
        let moments = self.named_moments().map(|entry| entry.1.bytes()).sum();
        [weights, moments].map(|bytes| Bytes::new(bytes as u64))
    }

    /// Adds all that [`Self::restore`] needs to `draft`. The fields of `more` join `checkpoint.json`.
    pub(crate) fn save(&self, draft: &mut Draft, more: &impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Joined<T> {
            #[serde(flatten)]
            state: State,
            step: u64,
            #[serde(flatten)]
            more: T,
        }
        let weights = checkpoint::contents(&self.store);
        let moments: Vec<_> =
            self.named_moments().map(|(name, array)| (name, Content::Floats(array))).collect();
        for (name, tensors) in [(checkpoint::MODEL, weights), (checkpoint::OPTIMIZER, moments)] {
            draft.add(name, |out, path| checkpoint::write_tensors(out, path, &tensors))?;
        }
        let state =
            State::new(self.seed, self.progress, &self.guard.planner.settings.optimizer, self.plan())?;
        draft.add_json(checkpoint::STATE, &Joined { state, step: self.progress.steps, more })
    }

    /// Takes on a checkpoint's tensors and progress. Its files have been verified.
    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let state = State::read(checkpoint)?;
        let path = checkpoint.path();
        let weights = Weights::exact(&path.join(checkpoint::MODEL), &self.store.parameters)?;
        let moments = StoredTensors::open(&path.join(checkpoint::OPTIMIZER))?;
        if moments.all().len() != self.named_moments().count() {
            return Err(
                moments.fault("this is the state of another optimizer, with or without momentum, or of other trained parameters")
            );
        }
        weights.load(&self.store, Key::new(state.seed))?;
        self.named_moments().try_for_each(|(name, array)| moments.load(&name, array))?;
        checkpoint.release();
        self.progress = state.progress;
        self.seed = state.seed;
        Ok(())
    }
}
