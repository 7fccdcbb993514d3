//! Telling a GPU of the next batch, so that its upload overlaps the step before it.

use super::Trainer;
use super::model_state::ModelState;
use crate::Batch;
use crate::params::Form;

impl Trainer {
    /// Whether [`Self::announce`] is of use.
    ///
    /// The next batch waits on the GPU through an update, so that must need no memory of its own. Micro-batches
    /// go one at a time, each while the one before is at work. Several processes run other tensors than they are given.
    pub fn uploads_ahead(&self) -> bool {
        let ModelState { store, moments, .. } = &self.model;
        let state = store.parameters.iter().flat_map(|(parameter, _)| moments.of(parameter));
        let updates_in_place =
            || !store.offloads() && state.flatten().all(|moment| moment.form() == Form::F32);
        let runs_as_given = self.plan().micro_batches() == 1 && self.processes().count() == 1;
        self.backend().has_host() && runs_as_given && updates_in_place()
    }

    /// Names the batch that follows the next step's. Its tensors must not change until its own step.
    pub fn announce(&self, batch: &Batch) {
        self.backend().uploads().announce(batch.tensors(), self.plan().predicted_peak());
    }
}
