//! A trainer to and from a checkpoint.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Trainer;
use super::model_state::ModelState;
use super::state::SavedState;
use crate::checkpoint::{
    self, ADAPTER_CONFIG, ADAPTER_MODEL, Checkpoint, Draft, MODEL, OPTIMIZER, RunFolder, saved_steps,
};
use crate::params::{Parameter, Placed, Role};
use crate::weights::{self, Content, Held, StoredTensors};
use crate::{Bytes, Error, Result};

/// One tensor of the optimizer's file.
struct SavedTensor<'a> {
    name: String,
    parameter: Parameter,
    /// Among the parameter's.
    index: usize,
    /// Only this process's rows, if it is divided.
    placed: &'a Placed,
}

impl Trainer {
    /// How many steps have been taken, those before a resume and those that were skipped included.
    pub fn steps(&self) -> u64 {
        self.model.progress.steps
    }

    /// How many of those changed the weights.
    pub fn updates(&self) -> u64 {
        self.model.progress.updates
    }

    /// Saves all that [`TrainerBuilder::resume`](crate::TrainerBuilder::resume) needs in a new folder
    /// inside `run`, named after the step, and gives its path. It appears whole or not at all.
    pub fn save_checkpoint(&self, run: impl AsRef<Path>) -> Result<PathBuf> {
        self.check_nothing_waits("a checkpoint")?;
        let saved = self.in_first_process(|| self.write_checkpoint(run.as_ref()))?;
        self.processes().value_of_first(saved.unwrap_or_default())
    }

    fn write_checkpoint(&self, run: &Path) -> Result<PathBuf> {
        let step = self.model.progress.steps;
        let folder =
            RunFolder::claim(run)?.ok_or_else(|| Error::in_file(run, "another process is saving here"))?;
        self.pin_base(run)?;
        if let Some((_, earlier)) = saved_steps(run)?.iter().find(|saved| saved.0 == step) {
            checkpoint::check_unpinned(earlier, "save in another folder")?;
            folder.set_aside(step, "superseded")?;
        }
        let mut draft = folder.draft(step)?;
        self.save(&mut draft, &())?;
        draft.commit()
    }

    /// Writes the weights and buffers in f32 as a safetensors file, which appears whole or not at all.
    /// LoRA's adapters are merged into their layers.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_whole()?;
        self.in_first_process(|| weights::save_weights(&self.model.store, path.as_ref())).map(drop)
    }

    /// Writes LoRA's adapters in `folder`, as PEFT's `adapter_config.json` and `adapter_model.safetensors`.
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.check_whole()?;
        let config =
            self.adapter_config().ok_or_else(|| Error::Input("this trainer has no LoRA adapters".into()))?;
        let folder = folder.as_ref();
        let save =
            || weights::save_adapter(&self.model.store, &config, folder).and_then(|()| self.pin_base(folder));
        self.in_first_process(save).map(drop)
    }

    /// If LoRA's frozen weights are a checkpoint's, tells that checkpoint of the adapters in `folder`.
    pub fn pin_base(&self, folder: &Path) -> Result<()> {
        self.model.frozen_weights.as_ref().map_or(Ok(()), |weights| weights.pin(folder))
    }

    fn adapter_config(&self) -> Option<serde_json::Value> {
        let lora = self.settings().tuning.lora.as_ref()?;
        let base = self.model.frozen_weights.as_ref()?.source.as_deref();
        Some(weights::adapter_config(lora, &self.model.store.parameters, base))
    }

    /// The optimizer's state and any carried state, under the names that it is saved by.
    fn named_moments(&self) -> impl Iterator<Item = SavedTensor<'_>> {
        let ModelState { store, moments, .. } = &self.model;
        store.parameters.iter().flat_map(|(parameter, declared)| {
            let moments = ["first_moment", "second_moment"].into_iter().zip(moments.of(parameter));
            let carried = (declared.role == Role::Carried).then(|| store.weight(parameter));
            let all = moments.chain([("carried", carried)]).enumerate();
            all.filter_map(move |(index, (kind, placed))| {
                let name = format!("{}.{kind}", declared.name);
                Some(SavedTensor { name, parameter, index, placed: placed? })
            })
        })
    }

    /// A checkpoint's file of weights or of adapters, and that of the optimizer's state.
    fn tensor_files(&self) -> [(&'static str, Vec<(String, Content<'_>)>); 2] {
        let own = match self.model.frozen_weights {
            Some(_) => (ADAPTER_MODEL, weights::adapter_contents(&self.model.store)),
            None => (MODEL, weights::contents(&self.model.store)),
        };
        let moments = self.named_moments().map(|SavedTensor { name, parameter, index, placed }| {
            match self.model.moments.share_of(parameter) {
                Some(_) => (name, self.gathered_moment(parameter, index)),
                None => (name, Content(Held::Stored(placed))),
            }
        });
        [own, (OPTIMIZER, moments.collect())]
    }

    /// What the weights and the optimizer's state take on disk, headers aside.
    pub fn saved_bytes(&self) -> [Bytes; 2] {
        self.tensor_files()
            .map(|(_, tensors)| tensors.iter().map(|entry| Bytes::new(entry.1.bytes() as u64)).sum())
    }

    /// Adds all that resuming needs to `draft`. The fields of `more` join `checkpoint.json`.
    /// Among several processes, it is for [`Self::in_first_process`].
    pub fn save(&self, draft: &mut Draft, more: &impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Joined<T> {
            #[serde(flatten)]
            state: SavedState,
            step: u64,
            #[serde(flatten)]
            more: T,
        }
        self.check_whole()?;
        let settings = self.settings();
        let files = self.tensor_files();
        for (name, tensors) in &files {
            draft.add(name, |out, path| weights::write_tensors(out, path, tensors))?;
        }
        if let Some(config) = self.adapter_config() {
            draft.add_json(ADAPTER_CONFIG, &config)?;
        }

        let unwritable = |cause: serde_json::Error| Error::Model(cause.to_string());
        let state = SavedState {
            format: checkpoint::FORMAT,
            written_by: concat!("ckpt-train ", env!("CARGO_PKG_VERSION")).into(),
            seed: self.model.seed,
            progress: self.model.progress,
            optimizer: Some(settings.optimizer.kind().to_string()),
            frozen_weights: self.model.frozen_weights.clone(),
            learning_rate: self.updates.fixed_rate,
            quantize: Some(settings.tuning.quantize),
            groups: Some(settings.groups.given.clone()),
            plan: serde_json::to_value(self.plan()).map_err(unwritable)?,
            schedule: serde_json::to_value(&self.plan().schedule).map_err(unwritable)?,
        };
        draft.add_json(checkpoint::STATE, &Joined { state, step: self.model.progress.steps, more })
    }

    /// Takes on the optimizer's state and the progress of a checkpoint, whose files have been verified.
    pub(super) fn restore(&mut self, checkpoint: &Checkpoint, state: &SavedState) -> Result<()> {
        let moments = StoredTensors::open(&checkpoint.path().join(OPTIMIZER))?;
        if moments.all().len() != self.named_moments().count() {
            return Err(
                moments.fault("this is the state of another optimizer, with or without momentum, or of other trained parameters")
            );
        }
        for SavedTensor { name, parameter, placed, .. } in self.named_moments() {
            let dims = &self.model.store.parameters[parameter].dims;
            match self.model.moments.share_of(parameter) {
                Some(share) => moments.load_rows(&name, dims, share.of(dims[0]).start, placed)?,
                None => moments.load(&name, placed)?,
            }
        }
        checkpoint.release();
        self.model.progress = state.progress;
        state.learning_rate.map_or(Ok(()), |rate| self.set_learning_rate(rate))
    }
}
