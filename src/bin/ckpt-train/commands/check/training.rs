//! A few training steps of each kind of model, on a GPU and on the CPU, from the same weights and batch.

use candle_core::{DType, Device};
use ckpt_train::check::{Finding, Served};
use ckpt_train::{Budget, Error, Result, Step};

use super::row::{Row, Stage};
use crate::args::Flags;
use crate::job::Job;
use crate::tasks;

const STEPS: usize = 3;

/// On top of the config that `init` prints. Every step takes the same batch, so each update shows in the next loss.
const SETTINGS: &[&str] = &["data.batch_size=16", "optimizer.schedule=constant", "optimizer.warmup_steps=0"];

/// Batch norm over few pixels, or a long step, would blow a new ResNet's rounding up into another run.
const RESNET_SETTINGS: &[&str] = &["data.image_size=64", "optimizer.lr=1e-5"];

#[derive(Clone, Copy)]
struct Trial {
    kind: &'static str,
    /// For the row's name.
    variant: &'static str,
    settings: &'static [&'static str],
    /// Whether the GPU gets its least budget, at which it offloads.
    offloads: bool,
    dtype: DType,
}

fn is_resnet(kind: &str) -> bool {
    kind.starts_with("resnet")
}

/// Each kind in f32, and in `half` with recomputation. Then the ways to save memory, on a language model.
fn trials(half: DType) -> Vec<Trial> {
    let plain = |kind| Trial { kind, variant: "", settings: &[], offloads: false, dtype: DType::F32 };
    let mut trials = Vec::new();
    for spec in tasks::specs() {
        let settings = if is_resnet(spec.name) { RESNET_SETTINGS } else { &[] };
        let trial = Trial { settings, ..plain(spec.name) };
        trials.extend([trial, Trial { dtype: half, ..trial }]);
    }
    let model = plain("causal-lm");
    trials.extend([
        Trial { variant: " with LoRA", settings: &["lora.rank=8"], ..model },
        Trial { variant: " with LoRA and nf4", settings: &["lora.rank=8", "model.quantize=nf4"], ..model },
        Trial { variant: " with int8 state", settings: &["optimizer.state=int8"], ..model },
        Trial { variant: ", offloaded", offloads: true, ..model },
    ]);
    trials
}

pub(super) fn rows(gpu: &Device, half: DType) -> Vec<Row> {
    trials(half).into_iter().map(|trial| trial.row(gpu)).collect()
}

impl Trial {
    fn row(self, gpu: &Device) -> Row {
        let mut served = None;
        let outcome = self.on_both(gpu, &mut served);
        let finding = Finding {
            operation: self.kind,
            dtype: self.dtype,
            error: *outcome.as_ref().unwrap_or(&f64::INFINITY),
            tolerance: self.tolerance(),
            failure: outcome.err().map(|cause| cause.to_string()),
            served,
        };
        let mut row = Row::of(Stage::Training, finding);
        row.operation = format!("training {}{}", self.kind, self.variant);
        row
    }

    fn tolerance(self) -> f64 {
        match self.dtype {
            DType::F32 => 1e-2,
            // 16 bits move a new ResNet50's gradients' norm by 8%.
            _ if is_resnet(self.kind) => 0.2,
            _ => 5e-2,
        }
    }

    /// Gives the error, and notes who has `served` the GPU.
    fn on_both(self, gpu: &Device, served: &mut Option<Served>) -> Result<f64> {
        let folder = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
        let path = folder.path().join("check.toml");
        std::fs::write(&path, tasks::template(Some(self.kind))?).map_err(Error::io(&path))?;
        let job = Job::open(&path, &self.flags())?;
        let batch = job.data.train_batch(0)?;
        let train = |device: &Device, budget: Budget, served: &mut Option<Served>| {
            let mut trainer = job.builder()?.device(device).budget(budget).build()?;
            if budget == Budget::Minimum && trainer.plan().host_bytes().get() == 0 {
                return Err(Error::Model("the plan at the least budget offloads nothing".into()));
            }
            let steps = (0..STEPS).map(|_| trainer.step(&batch).map(Figures::of)).collect::<Result<Vec<_>>>();
            *served = trainer.take_served();
            steps
        };
        let got = train(gpu, if self.offloads { Budget::Minimum } else { Budget::Free }, served)?;
        Ok(distance(&got, &train(&Device::Cpu, Budget::Free, &mut None)?))
    }

    /// The flags of the CPU's run.
    fn flags(self) -> Flags {
        let mut set: Vec<String> = SETTINGS.iter().chain(self.settings).map(|it| it.to_string()).collect();
        match self.dtype {
            DType::F32 => set.push("plan.mode=checkpoint".into()),
            half => set.extend(["plan.mode=both".into(), format!("plan.half={}", half.as_str())]),
        }
        Flags { device: "cpu".into(), set, ..Flags::default() }
    }
}

/// What is compared of a step.
#[derive(Clone, Copy)]
struct Figures {
    loss: f64,
    /// `None` if the step was skipped.
    gradient_norm: Option<f64>,
}

impl Figures {
    fn of(step: Step) -> Self {
        Self { loss: step.loss, gradient_norm: (!step.skipped).then_some(step.gradient_norm) }
    }
}

/// The largest difference of a loss, as a share of the first one, or of the first gradients' norm.
///
/// Later norms are left out: in a deep network they wander with the rounding of the updates before.
fn distance(got: &[Figures], expected: &[Figures]) -> f64 {
    let losses = got.iter().zip(expected).map(|(got, other)| (got.loss - other.loss) / expected[0].loss);
    // In f16 a first step may overflow, on either side, until the loss scale has come down.
    let first = got.iter().zip(expected).find_map(|(got, other)| got.gradient_norm.zip(other.gradient_norm));
    let norm = first.map_or(f64::NAN, |(got, other)| got / other - 1.0);
    losses
        .chain([norm])
        .map(|apart| if apart.is_nan() { f64::INFINITY } else { apart.abs() })
        .fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::super::row::render;
    use super::*;

    fn trial(kind: &str) -> Trial {
        let trial = trials(DType::BF16).into_iter().find(|trial| trial.kind == kind).unwrap();
        Trial { settings: &["data.batch_size=2"], ..trial }
    }

    #[test]
    fn a_sound_device_trains_as_the_cpu_does_and_a_failing_trial_only_fails_its_row() {
        let row = trial("vit").row(&Device::Cpu);
        assert!(row.passed, "{}", render(&[row]));
        let row = Trial { offloads: true, ..trial("vit") }.row(&Device::Cpu);
        assert!(!row.passed && render(&[row]).contains("offloads nothing"));
    }

    #[test]
    fn a_missing_update_or_a_wrong_gradient_shows() {
        let steps = |losses: [f64; 3], gradient_norm| {
            losses.map(|loss| Figures { loss, gradient_norm: Some(gradient_norm) })
        };
        let sound = steps([4.0, 3.0, 2.0], 1.0);
        assert_eq!(distance(&sound, &sound), 0.0);
        assert_eq!(distance(&steps([4.0; 3], 1.0), &sound), 0.5);
        assert_eq!(distance(&steps([4.0, 3.0, 2.0], 1.25), &sound), 0.25);
        assert_eq!(distance(&steps([4.0, f64::NAN, 2.0], 1.0), &sound), f64::INFINITY);
    }
}
