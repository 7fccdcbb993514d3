//! `RUN/best` and `train.patience`.

use serde_json::Value;

use super::{edit, reversing};
use crate::folder::Folder;

/// A run that is soon worse at its validation data, whose targets follow another rule. It saves less often than it
/// validates, and its rate does not depend on its length.
const OVERFITTING: &str = "config.toml --json --set optimizer.schedule=constant --set optimizer.lr=0.05 \
    --set train.steps=200 --set train.validate_every=2 --set checkpoint.every=5 --set checkpoint.keep=1 \
    --set train.patience=4";

fn overfitting() -> Folder {
    let folder = reversing();
    folder.write("valid.tsv", "7\t11\n28\t3\n63\t999\n112\t5050\n");
    folder
}

/// Each validation's step and loss.
fn validations(folder: &Folder) -> Vec<(u64, f64)> {
    let lines = std::fs::read_to_string(folder.path("run/metrics.jsonl")).unwrap();
    let entries = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries.filter_map(|entry| entry["step"].as_u64().zip(entry["validation"]["loss"].as_f64())).collect()
}

fn checkpoint(step: u64) -> String {
    format!("run/step-{step:08}")
}

#[test]
fn patience_stops_a_run_and_every_command_finds_its_best() {
    let folder = overfitting();
    let run = folder.run(OVERFITTING).json();
    let validations = validations(&folder);
    let &(best, loss) = validations.iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    let last = best + 4 * 2;
    assert!(run["stopped_early"] == true && run["steps"] == last, "{validations:?}");
    assert!(run["best_checkpoint"] == checkpoint(best) && run["checkpoint"] == checkpoint(last));

    assert_eq!(folder.run("eval run/best --json").json()["loss"], loss);
    for command in ["inspect run/best/", "predict run/best 7"] {
        assert_eq!(folder.run(&format!("{command} --json")).json()["checkpoint"], checkpoint(best));
    }
    let copy =
        "config.toml --json --set model.weights=run/best --set train.steps=0 --set checkpoint.dir=copy";
    folder.run(copy).json();
    assert_eq!(folder.state("copy/step-00000000").0[0], folder.state(&checkpoint(best)).0[0]);
    let fork = folder.run(&format!("{OVERFITTING} --resume-from run/best --set checkpoint.dir=fork")).json();
    assert!(fork["steps"] == last && fork["losses"].as_array().unwrap().len() == 8);

    edit(&folder.path(&checkpoint(best)).join("model.safetensors"), |bytes| bytes.truncate(100));
    let next = folder.run("eval run/best --json").expect(0, &["damaged", "the next best"]).json();
    assert_eq!(next["checkpoint"], checkpoint(last));
}

#[test]
fn a_resumed_run_stops_where_an_unbroken_one_does() {
    let folder = overfitting();
    let last =
        folder.run(&format!("{OVERFITTING} --set checkpoint.dir=whole")).json()["steps"].as_u64().unwrap();
    // It ends between two validations, and then at one.
    for steps in [last - 5, last - 2] {
        let part = folder.run(&format!("{OVERFITTING} --resume --set train.steps={steps}")).json();
        assert_eq!(part["stopped_early"], false);
    }
    let rest = folder.run(&format!("{OVERFITTING} --resume")).json();
    assert!(rest["steps"] == last && rest["stopped_early"] == true, "{rest}");
    assert_eq!(folder.state(&checkpoint(last)), folder.state(&format!("whole/step-{last:08}")));

    let again = folder.run(&format!("{OVERFITTING} --resume")).expect(0, &["already finished"]).json();
    assert!(again["steps"] == last && again["stopped_early"] == true);
    let more = folder.run(&format!("{OVERFITTING} --resume --set train.patience=5")).json();
    assert!(more["steps"].as_u64() >= Some(last + 2));
}

#[test]
fn patience_and_best_need_validation_data() {
    let folder = reversing();
    let unvalidated =
        "config.toml --set data.validation= --set data.validation_fraction=0 --set train.steps=1";
    folder
        .run(&format!("{unvalidated} --set train.patience=2"))
        .expect(2, &["train.patience", "data.validation"]);
    folder.run("config.toml --set train.patience=0").expect(2, &["train.patience must be"]);
    folder.run("eval run/best").expect(2, &["run"]);
    folder.run(unvalidated).expect(0, &[]);
    folder.run("predict run/best 7").expect(2, &["none is the best"]);
    folder.run("eval run/step-00000001/best").expect(2, &["one checkpoint"]);

    std::fs::rename(folder.path("run/step-00000001"), folder.path("best")).unwrap();
    assert_eq!(folder.run("inspect best --json").json()["step"], 1);
}
