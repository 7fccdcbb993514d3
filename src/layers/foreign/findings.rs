//! What has been learnt of one module, so that it is measured and checked no more often than it must be.

use std::collections::HashMap;
use std::rc::Rc;

use super::cost::{CostModel, ModuleCost};
use super::module::Instance;
use super::signature::Signature;
use super::split::Verdicts;
use super::{audit, constructor, probe, products};
use crate::ops::Backend;
use crate::tape::{Checks, Probing};
use crate::{Bytes, Result};

/// The peaks that real passes have had: with no graph, with one, and in the backward.
pub(super) type Peaks = [u64; 3];

#[derive(Default)]
pub(super) struct Findings {
    models: Vec<Rc<CostModel>>,
    /// Only where they were above the model's, as when memory depends on the data.
    surprises: HashMap<Signature, Peaks>,
    /// The [`Signature::gradients`] that have passed these checks.
    checked: Vec<(Vec<bool>, Checks)>,
    pub splits: Verdicts,
}

impl Findings {
    fn model(&self, signature: &Signature) -> Option<&Rc<CostModel>> {
        self.models.iter().find(|model| model.family.contains(signature))
    }

    fn measure(&mut self, instance: &Instance, signature: &Signature, room: Bytes) -> Result<Rc<CostModel>> {
        // Other shapes of a module are not worth a stop, which frees nothing.
        let earlier = self.models.iter().map(|model| model.probed).min();
        probe::require_room(instance.name(), earlier.unwrap_or(0), room)?;
        let model = Rc::new(probe::measure(instance, signature, room)?);
        self.models.push(model.clone());
        Ok(model)
    }

    /// Measures and checks the module for `signature`, unless that has been done.
    pub(super) fn investigate(
        &mut self,
        instance: &Instance,
        signature: &Signature,
        probing: &Probing,
        checks: Checks,
        backend: &Backend,
    ) -> Result<Rc<CostModel>> {
        let model = match self.model(signature) {
            Some(model) => model.clone(),
            None => probing.run(backend, |room| {
                probing.report(|| format!("measuring {}", instance.title()));
                self.measure(instance, signature, room)
            })?,
        };
        probing.note_held(model.probed);

        let checked = (signature.gradients(), checks);
        if checks != Checks::Nothing && !self.checked.contains(&checked) {
            let audits = checks == Checks::All;
            probing.run(backend, |room| constructor::check(instance, &model, probing.trains, room))?;
            if backend.kernels().gauge().is_host() {
                probing.run(backend, |room| products::check(instance, &model, audits, room))?;
            }
            if audits {
                let report = |passed, all| {
                    probing.report(|| format!("auditing {}: {passed} of {all} gradients", instance.title()));
                };
                probing.run(backend, |room| audit::run(instance, &model, room, &report))?;
            }
            self.checked.push(checked);
        }
        Ok(model)
    }

    /// A batch in shapes that were not planned for is charged its share of the largest.
    pub(super) fn cost(&self, signature: &Signature) -> ModuleCost {
        let mut cost = match self.model(signature) {
            Some(model) => model.at(signature.rows()),
            None => self.share(signature).unwrap_or_default(),
        };
        if let Some(&[running, recording, backward]) = self.surprises.get(signature) {
            cost.running = cost.running.max(running);
            cost.recording = cost.recording.max(recording);
            cost.backward = cost.backward.max(backward);
        }
        cost
    }

    fn share(&self, signature: &Signature) -> Option<ModuleCost> {
        let alike = self.models.iter().filter(|model| model.family.full.dtype == signature.dtype);
        let largest = alike.max_by_key(|model| model.family.full.input_bytes())?;
        let full = largest.at(largest.family.rows);
        let share = signature.input_bytes() as f64 / largest.family.full.input_bytes().max(1) as f64;
        let part = |bytes: u64| (bytes as f64 * share.min(1.0)) as u64;
        let [running, recording, backward] = [full.running, full.recording, full.backward].map(part);
        Some(ModuleCost { running, recording, backward, ..ModuleCost::default() })
    }

    /// Lets later steps and plans allow for a real pass that took more than expected, in this one of the [`Peaks`].
    pub(super) fn note_surprise(&mut self, signature: &Signature, phase: usize, peak: u64) {
        if self.model(signature).is_some() {
            let highest = &mut self.surprises.entry(signature.clone()).or_default()[phase];
            *highest = peak.max(*highest);
        }
    }
}
