//! An adapter keeps the weights that it was trained on, and `--overwrite` deletes nothing that is needed.

use serde_json::Value;

use super::reversing;
use crate::folder::Folder;

const BASE: &str = "config.toml --json --set checkpoint.keep=1 --set optimizer.schedule=constant";
const ADAPTER: &str = "config.toml --json --set optimizer.schedule=constant --set lora.rank=2";
const PINNED: &str = "step-00000001";

/// A folder with a `run` of one step, and a run called `adapter` on `weights`.
fn adapted(weights: &str) -> Folder {
    let folder = reversing();
    folder.run(&format!("{BASE} --set train.steps=1")).json();
    adapt(&folder, &format!("--set model.weights={weights} --set train.steps=1"));
    folder
}

fn adapt(folder: &Folder, flags: &str) -> Value {
    folder.run(&format!("{ADAPTER} --set checkpoint.dir=adapter {flags}")).json()
}

#[test]
fn an_adapter_keeps_its_step_while_the_run_goes_on() {
    for weights in ["run", "run/best", "run/step-00000001/model.safetensors"] {
        let folder = adapted(weights);
        let loss = || folder.run("eval adapter --json").json()["loss"].take();
        let before = loss();
        let start = format!("--set model.weights={weights} --set train.steps=2");
        let unbroken = adapt(&folder, &format!("{start} --set checkpoint.dir=unbroken"));
        let base = folder.run(&format!("{BASE} --set train.steps=12 --resume")).json();
        assert_eq!(base["best_checkpoint"], "run/step-00000012");
        assert_eq!(folder.list("run"), [PINNED, "step-00000012"]);

        assert_eq!(loss(), before);
        let again =
            format!("{start} --set train.steps=0 --set lora.weights=adapter --set checkpoint.dir=next");
        assert_eq!(adapt(&folder, &again)["validation"]["loss"], before);
        assert_eq!(adapt(&folder, &format!("{start} --resume"))["validation"], unbroken["validation"]);

        std::fs::rename(folder.path("run"), folder.path("moved")).unwrap();
        assert_eq!(folder.run("eval next --json --set model.weights=moved").json()["loss"], before);
        let other =
            "--set model.weights=moved/step-00000012 --set lora.weights=next --set checkpoint.dir=other";
        folder.run(&format!("{ADAPTER} {other}")).expect(2, &["not the frozen weights"]);
    }
}

#[test]
fn overwrite_refuses_to_delete_what_the_new_run_starts_from() {
    let folder = reversing();
    folder.run(&format!("{BASE} --set train.steps=1")).json();
    for (run, weights) in
        [(ADAPTER, "run"), (ADAPTER, "run/best"), (BASE, "run/step-00000001/model.safetensors")]
    {
        folder
            .run(&format!("{run} --overwrite --set model.weights={weights}"))
            .expect(2, &["model.weights", "set checkpoint.dir"]);
    }
    adapt(&folder, "--set model.weights=run --set train.steps=1");
    let own = "--set model.weights=run --set lora.weights=adapter --set checkpoint.dir=adapter --overwrite";
    folder.run(&format!("{ADAPTER} {own}")).expect(2, &["lora.weights"]);
    folder.run("eval adapter").expect(0, &[]);
}

#[test]
fn a_base_is_replaced_only_once_no_adapter_needs_it() {
    let folder = adapted("run");
    let overwrite = format!("{BASE} --set train.steps=2 --overwrite");
    folder.run(&overwrite).expect(2, &["adapter needs these weights", "adapters.txt"]);
    folder.run("eval adapter").expect(0, &[]);

    adapt(&folder, "--set train.steps=1 --overwrite");
    folder.run(&overwrite).json();
    assert_eq!(folder.list("run"), ["step-00000002"]);

    // An adapter that is gone may only have moved.
    adapt(&folder, "--set model.weights=run --set train.steps=1 --overwrite");
    std::fs::rename(folder.path("adapter"), folder.path("moved")).unwrap();
    folder.run(&overwrite).json();
    folder.run("eval moved --set model.weights=run/superseded-step-00000002").expect(0, &[]);
}

#[test]
fn an_adapter_keeps_its_commit_when_the_hubs_branch_moves() {
    let folder = reversing();
    let publish = |commit: &str, steps: u32| {
        let saved = folder.run(&format!("{BASE} --resume --set train.steps={steps}")).json();
        let model = folder.path("cache/models--some--model");
        let snapshot = model.join("snapshots").join(commit);
        for part in [&snapshot, &model.join("refs")] {
            std::fs::create_dir_all(part).unwrap();
        }
        let weights = folder.path(saved["checkpoint"].as_str().unwrap()).join("model.safetensors");
        std::fs::copy(weights, snapshot.join("model.safetensors")).unwrap();
        std::fs::write(model.join("refs/v2"), commit).unwrap();
    };
    let offline = |arguments: &str| -> Value {
        let mut command = folder.command(arguments);
        let output =
            command.env("HF_HUB_CACHE", folder.path("cache")).env("HF_HUB_OFFLINE", "1").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    };
    let first = "a".repeat(40);
    publish(&first, 1);
    let train =
        format!("{ADAPTER} --set model.weights=hf:some/model@v2 --set checkpoint.dir=adapter --resume");
    let trained = offline(&format!("{train} --set train.steps=1"));
    let config = std::fs::read(folder.path("adapter/step-00000001/adapter_config.json")).unwrap();
    let config: Value = serde_json::from_slice(&config).unwrap();
    assert_eq!([&config["base_model_name_or_path"], &config["revision"]], ["some/model", first.as_str()]);

    publish(&"b".repeat(40), 2);
    assert_eq!(offline("eval adapter --json")["loss"], trained["validation"]["loss"]);
    assert_eq!(offline(&format!("{train} --set train.steps=2"))["steps"], 2);
}
