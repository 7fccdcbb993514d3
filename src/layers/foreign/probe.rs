//! Measures a user's module. It cannot run on shapes alone, so it runs on the CPU at a few small batches.

use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::{DType, Tensor};

use super::bench::{Bench, Draw};
use super::cost::{CostModel, Sample};
use super::growth::{FIRST_ROWS, MOST_SAMPLES};
use super::module::Instance;
use super::signature::{Family, Signature, bytes};
use crate::error::require;
use crate::memory::allocator;
use crate::memory::watch::Usage;
use crate::params::Role;
use crate::{Bytes, Error, Result};

/// Two samples give a line, and the third shows whether it is one.
const FEWEST_SAMPLES: usize = 3;
/// The most rows that a module's checks give it. A batch this small is measured as it is.
pub(super) const CHECKED_ROWS: usize = FIRST_ROWS + FEWEST_SAMPLES - 1;

/// Refuses to go on with the module called `name` unless `needed` bytes fit in `room`.
pub(super) fn require_room(name: &str, needed: u64, room: Bytes) -> Result<()> {
    if Bytes::new(needed) <= room {
        return Ok(());
    }
    Err(Error::budget(format!(
        "the budget is too small to measure `{name}`, which takes at least {} when {room} is left\n\
         a plan for Budget::Minimum gives the whole model's minimum",
        Bytes::new(needed).whole_mib()
    )))
}

/// Runs a module on made-up shapes or values. `None` if it refuses them, by an error or a panic.
pub(super) fn attempt<T>(work: impl FnOnce() -> Result<Option<T>>) -> Result<Option<T>> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Err(stop @ Error::Budget(_))) => Err(stop),
        Ok(Ok(result)) => Ok(result),
        Ok(Err(_)) | Err(_) => Ok(None),
    }
}

/// The sizes of a module's parameters, in f32.
pub(super) struct WeightBytes {
    pub all: u64,
    trained: u64,
}

impl WeightBytes {
    pub(super) fn of(instance: &Instance) -> Self {
        let mut sizes = Self { all: 0, trained: 0 };
        for (_, declared) in instance.tensors() {
            let size = bytes(&declared.dims, DType::F32);
            sizes.all += size;
            if declared.role == Role::Trained {
                sizes.trained += size;
            }
        }
        sizes
    }

    /// A floor on a probe. Candle's backward holds a gradient, the zeros it is added to and their sum,
    /// at each of a weight's views. Drawing a weight holds it twice.
    fn least_probe(&self) -> u64 {
        self.all + self.all.max(4 * self.trained)
    }
}

struct Probe<'a> {
    bench: Bench<'a>,
    weights: WeightBytes,
    room: Bytes,
}

impl Probe<'_> {
    fn sample(&self, rows: usize) -> Result<Sample> {
        let inputs = self.bench.inputs(rows, Draw::USUAL)?;
        let running = self.bench.run(&inputs, true, Vec::new())?.1;
        let (pass, recording) = self.bench.run(&inputs, true, self.bench.family.full.gradients())?;
        let seed = |output: &Tensor| output.dtype().is_float().then(|| output.zeros_like()).transpose();
        let seeds = pass.outputs.iter().map(seed).collect::<Result<Vec<_>, _>>()?;
        let backward = self.bench.backward(&pass, &seeds)?.1;
        let outputs = pass.outputs.iter().map(|output| (output.dims().to_vec(), output.dtype())).collect();
        Ok(Sample { outputs, holds: pass.record.holds(), running, recording, backward })
    }

    /// The most that taking `sample` held, or that the checks hold at its size.
    fn held(&self, sample: &Sample, rows: usize) -> u64 {
        // What stays for packing is each thread's own buffer, which only the first product makes.
        let peak = |usage: &Usage| (usage.total.peak - usage.packing.now).max(0) as u64;
        let graph = (sample.recording.total.now - sample.recording.packing.now).max(0) as u64;
        let pass = peak(&sample.running).max(peak(&sample.recording)).max(graph + peak(&sample.backward));
        let workers = sample.backward.worker_block.max(sample.running.worker_block);
        let outputs: u64 = sample.outputs.iter().map(|(dims, dtype)| bytes(dims, *dtype)).sum();
        let edges = self.bench.family.at(rows).input_bytes() + outputs;
        // The audit holds all gradients, and a moved copy of each weight, during a forward.
        let audit = 2 * self.weights.trained + peak(&sample.running);
        let workers = 2 * workers * rayon::current_num_threads() as u64;
        (self.weights.all + 4 * edges + pass.max(audit) + workers).max(self.weights.least_probe())
    }

    /// `None` if the outputs' shapes do not follow from the samples'.
    fn run(&mut self, family: &Family) -> Result<Option<CostModel>> {
        self.bench.family = family.clone();
        let name = self.bench.instance.name();
        let first_rows = if family.is_fixed() { family.rows } else { FIRST_ROWS };
        // Drawing an input holds it twice.
        require_room(name, self.weights.all + 2 * family.at(first_rows).input_bytes(), self.room)?;
        // These passes also start threads and fill caches, which the measured ones then do not.
        let unrepeatable = self.bench.varies(&self.bench.inputs(first_rows, Draw::USUAL)?, true)?;

        let mut samples = Vec::new();
        let mut held = Vec::new();
        for rows in (first_rows..=family.rows).take(MOST_SAMPLES) {
            // Refusing before a sample is better than stopping it, which frees nothing.
            if let [.., before, last] = held[..] {
                require_room(name, last + u64::saturating_sub(last, before), self.room)?;
            }
            let sample = self.sample(rows)?;
            held.push(self.held(&sample, rows));
            samples.push(sample);
            let is_last = rows == family.rows || samples.len() == MOST_SAMPLES;
            if samples.len() >= FEWEST_SAMPLES || is_last {
                let model = CostModel::fit(family, &samples, self.weights.all, unrepeatable);
                if let Some(mut model) = model.filter(|model| is_last || model.is_settled()) {
                    model.probed = held.iter().copied().max().unwrap_or(0);
                    return Ok(Some(model));
                }
            }
        }
        Ok(None)
    }
}

/// Takes no more than `room`.
pub(super) fn measure(instance: &Instance, signature: &Signature, room: Bytes) -> Result<CostModel> {
    let name = instance.name();
    require!(
        allocator::is_installed(),
        "measuring the Candle module `{name}` needs ckpt_train::Allocator as the program's #[global_allocator]"
    );
    let weights = WeightBytes::of(instance);
    require_room(name, weights.least_probe(), room)?;
    let fixed = Family::fixed(signature);
    let mut bench = Bench::new(instance, &fixed, signature.dtype, room)?;
    bench.limits.keeps_curve = true;
    let mut probe = Probe { bench, weights, room };
    if signature.rows() > CHECKED_ROWS {
        for family in Family::guesses(signature) {
            if let Some(model) = attempt(|| probe.run(&family))? {
                return Ok(model);
            }
        }
    }
    // The batch is small, or the module takes no other size. If it fails here, it fails in training.
    probe.run(&fixed)?.ok_or_else(|| Error::Model(format!("`{name}` cannot be measured")))
}
