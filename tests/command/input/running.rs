//! What happens around a run that is under way loses nothing.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use candle_core::{DType, Device, Tensor};
use serde_json::Value;

use super::translator;
use crate::folder::Folder;

/// Kills a run that a failed test would leave behind.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts the command, and returns once it has shown a step.
fn start(folder: &Folder, arguments: &str) -> Running {
    let mut child =
        folder.command_on_cpu(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("step ")));
    Running(child)
}

fn validations(folder: &Folder, run: &str) -> Vec<Value> {
    let lines = std::fs::read_to_string(folder.path(run).join("metrics.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["validation"].take()).collect()
}

#[test]
fn a_validation_that_a_signal_cuts_short_is_made_on_resuming_and_can_be_the_best() {
    let folder = translator();
    // Training teaches the opposite, so the first validation is the best.
    folder.write("few.tsv", "a\tx x x\n".repeat(3000));
    let train = "config.toml --json --resume --set optimizer.kind=sgd --set optimizer.lr=1 --set train.steps=3 --set train.validate_every=1 --set checkpoint.keep=1";
    let unbroken = folder.feed(&format!("{train} --set checkpoint.dir=unbroken")).json();
    assert_eq!(unbroken["best_checkpoint"], "unbroken/step-00000001");

    let mut run = start(&folder, train);
    // SAFETY: the child has not been reaped, so the id is still its own.
    assert_eq!(unsafe { libc::kill(run.0.id() as i32, libc::SIGINT) }, 0);
    assert_eq!(run.0.wait().unwrap().code(), Some(130));
    assert_eq!(folder.feed(train).json()["best_checkpoint"], "run/step-00000001");
    assert_eq!(validations(&folder, "run"), validations(&folder, "unbroken"));
    assert_eq!(
        folder.feed("inspect run/step-00000001 --json").json()["validation"],
        validations(&folder, "run")[0]
    );
}

#[test]
fn a_run_that_rotates_its_checkpoints_can_be_read_at_any_moment() {
    let folder = translator();
    folder.feed("config.toml").expect(0, &[]);
    let rotating = "--set checkpoint.every=1 --set checkpoint.keep=1 --set train.validate_every=9999999";
    let run = start(&folder, &format!("config.toml --resume --set train.steps=9999999 {rotating}"));
    let from_weights =
        "config.toml --set model.weights=run --set checkpoint.save=false --set checkpoint.dir=other";
    for command in ["eval run", "predict run a", "inspect run", from_weights].repeat(10) {
        let outcome = folder.feed(command).expect(0, &[]);
        assert!(!outcome.stderr.contains("damaged"), "{outcome:#?}");
    }
    drop(run);
    let kept = folder.feed("inspect run --json").json()["run"].as_array().unwrap().len();
    assert!(kept <= 4, "{kept} checkpoints are left");
}

#[test]
fn a_data_file_that_is_rewritten_during_a_run_saves_and_stops_it() {
    let folder = translator();
    let ids = |id: u32| (Tensor::ones((4, 3), DType::U32, &Device::Cpu).unwrap() * f64::from(id)).unwrap();
    let write = |id| {
        let tensors = HashMap::from([("inputs", ids(id)), ("targets", ids(2))]);
        candle_core::safetensors::save(&tensors, folder.path("new")).unwrap();
        folder.write("rows", std::fs::read(folder.path("new")).unwrap());
    };
    write(1);
    let data = "--set data.kind=tensors --set data.train=rows --set data.validation=";
    let mut run = start(
        &folder,
        &format!("config.toml {data} --set train.steps=9999999 --set checkpoint.every=9999999"),
    );
    write(2);
    let said = std::io::read_to_string(run.0.stderr.take().unwrap()).unwrap();
    assert_eq!(run.0.wait().unwrap().code(), Some(2));
    assert!(said.contains("rows: the file changed") && said.contains("saved run/step-"), "{said}");
    assert!(folder.feed("inspect run --json").json()["step"].as_u64() > Some(0));
}

#[test]
fn a_nan_validation_draws_a_warning_and_is_not_the_best() {
    let folder = Folder::with_config(
        "model = { kind = 'resnet18', freeze = ['conv1', 'layer'] }
        data = { kind = 'tensors', train = 'good', validation = 'bad', batch_size = 2 }
        train.steps = 1
        checkpoint.dir = 'run'",
    );
    for (name, value) in [("good", 0.5), ("bad", f32::NAN)] {
        let inputs = Tensor::from_vec(vec![value; 2 * 3 * 8 * 8], (2, 3, 8, 8), &Device::Cpu).unwrap();
        let targets = Tensor::new(&[0_u32, 1], &Device::Cpu).unwrap();
        candle_core::safetensors::save(
            &HashMap::from([("inputs", inputs), ("targets", targets)]),
            folder.path(name),
        )
        .unwrap();
    }
    let report = folder.feed("config.toml --json").expect(0, &["warning", "NaN"]).json();
    assert!(report["validation"]["loss"].is_null() && report["best_checkpoint"].is_null(), "{report}");
    folder.feed("eval run").expect(0, &["warning", "NaN"]);
}
