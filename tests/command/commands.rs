//! What the commands print, and how they fail.

use crate::folder::Folder;

const SMALL: &str = "[model]\nkind = 'seq2seq'\nembedding = 16\nhidden = 32\nattention = 16\ndropout = 0.1
[data]\nkind = 'pairs'\ntrain = 'sample:cmudict'\nbatch_size = 32\nmax_length = 24
[optimizer]\nkind = 'adam'\nlr = 0.02\n[train]\nsteps = 3\n";

#[test]
fn a_run_learns_and_repeats_bit_for_bit() {
    let folder = Folder::with_config(SMALL);
    let run = |seed: u32| {
        let report = folder
            .run(&format!("config.toml --json --mode both --set train.steps=60 --set seed={seed}"))
            .json();
        let weights = folder.path(report["checkpoint"].as_str().unwrap()).join("model.safetensors");
        (report["losses"].clone(), report["validation"].clone(), std::fs::read(weights).unwrap())
    };
    let first = run(1);
    assert!(
        first.1["loss"].as_f64().unwrap() < 0.65 * first.0[0].as_f64().unwrap(),
        "{} {}",
        first.0,
        first.1
    );
    assert!(run(1) == first && run(2).2 != first.2);
}

#[test]
fn every_config_from_init_plans_from_an_empty_folder() {
    for kind in ["", "resnet18", "resnet34", "resnet50", "seq2seq"] {
        let folder = Folder::with_config("");
        folder.write("config.toml", folder.run(&format!("init {kind}")).stdout);
        let plan = folder.run("plan config.toml --json --device cpu").json();
        let recomputes =
            plan["blocks"].as_array().unwrap().iter().any(|block| block["forward_passes"].as_u64() > Some(1));
        assert!(plan["fits"] == true && (recomputes || !kind.is_empty()), "{kind}: {plan}");
    }
}

#[test]
fn the_reference_workloads_are_planned_without_being_allocated() {
    let configs = [include_str!("../../configs/resnet18.toml"), include_str!("../../configs/seq2seq.toml")];
    for (config, parameters) in configs.into_iter().zip([11_689_512, 73_308_501]) {
        let outcome = Folder::with_config(config).run("plan config.toml --json --device cpu");
        let weights = outcome.json()["peak"]["weights"].as_u64().unwrap();
        assert!((4 * parameters..4 * parameters + (256 << 10)).contains(&weights) && outcome.peak < 32 << 20);
    }
}

#[test]
fn each_mode_uses_only_its_own_savings() {
    let folder = Folder::with_config(include_str!("../../configs/resnet18.toml"));
    for (mode, dtype, recomputes) in [
        ("baseline", "f32", false),
        ("amp", "f16", false),
        ("checkpoint", "f32", true),
        ("both", "f16", true),
    ] {
        let flags =
            format!("--mode {mode} --set plan.budget= --set plan.half=f16 --set plan.keep_f32=['fc']");
        let plan = folder.run(&format!("plan config.toml --json --device cpu {flags}")).json();
        let (last, blocks) = plan["blocks"].as_array().unwrap().split_last().unwrap();
        assert!(blocks.iter().all(|block| block["dtype"] == dtype) && last["dtype"] == "f32", "{plan}");
        assert_eq!(blocks.iter().any(|block| block["forward_passes"].as_u64() > Some(1)), recomputes);
        assert!(plan["predicted_time_ratio"].as_f64().unwrap() <= 1.5);
    }
}

#[test]
fn a_plan_that_does_not_fit_is_printed_all_the_same() {
    let folder = Folder::with_config(include_str!("../../configs/resnet18.toml"));
    let json = folder.run("plan config.toml --device cpu --budget 100MiB --json");
    assert_eq!(
        (json.status, &serde_json::from_str::<serde_json::Value>(&json.stdout).unwrap()["fits"]),
        (3, &false.into())
    );
    let table = folder.run("plan config.toml --device cpu --budget 100MiB");
    assert!(
        ["layer4.1", "bf16", "recomputed", "optimizer state"].iter().all(|word| table.stdout.contains(word))
    );
    assert!(table.stderr.contains("what would lower it: a smaller batch"), "{}", table.stderr);
}

#[test]
fn compare_runs_each_mode_from_the_same_start_and_marks_one_that_does_not_fit() {
    let folder = Folder::with_config(SMALL);
    let flags = "--device cpu --set data.batch_size=300 --set train.steps=2";
    let runs = folder.run(&format!("compare config.toml --json {flags}")).json()["runs"].clone();
    let figure = |run: usize, key: &str| runs[run][key].as_f64().unwrap();
    assert_eq!([0, 1, 2, 3].map(|run| runs[run]["mode"].clone()), ["baseline", "amp", "checkpoint", "both"]);
    assert_eq!([0, 1].map(|run| figure(run, "final_loss")), [2, 3].map(|run| figure(run, "final_loss")));
    assert!(
        figure(3, "peak_bytes") < figure(1, "peak_bytes")
            && figure(1, "peak_bytes") < figure(0, "peak_bytes")
    );

    let budget = figure(0, "predicted_peak_bytes") as u64 - 1;
    let table = folder.run(&format!("compare config.toml --budget {budget} {flags}"));
    let rows: Vec<bool> = table.stdout.lines().skip(1).map(|row| row.contains("does not fit")).collect();
    assert_eq!((table.status, rows), (0, vec![true, false, false, false]), "{}", table.stdout);
    assert!(!folder.path("checkpoints").exists());
}

#[test]
fn bad_input_exits_2_with_the_place_and_the_cause() {
    let folder = Folder::with_config(SMALL);
    folder.write("typo.toml", SMALL.replace("hidden", "hiden"));
    folder.write("rows.tsv", "a b\tc\nd\te\nf\tg\th\ni\tj\n");
    folder.write("weights.safetensors", "not tensors at all");
    let cases: [(&str, &[&str]); 10] = [
        ("typo.toml", &["typo.toml:4", "hiden", "hidden"]),
        ("absent.toml", &["absent.toml", "No such file"]),
        ("config.toml --budget lots", &["--budget", "`lots` is not a size"]),
        ("config.toml --mode fast", &["--mode", "baseline, amp"]),
        ("config.toml --set data.batch_size=0", &["data.batch_size"]),
        ("config.toml --set data.train=rows.tsv", &["rows.tsv:3", "found 3"]),
        ("config.toml --set model.weights=weights.safetensors", &["weights.safetensors"]),
        ("config.toml --set model.freeze=['trunk']", &["`trunk`", "encoder"]),
        ("config.toml --set model.freeze=['so','e','k','i','t','q','sc','c','r','o']", &["nothing to train"]),
        ("init transformer", &["transformer", "seq2seq"]),
    ];
    for (arguments, words) in cases {
        let outcome = folder.run(arguments);
        assert!(
            outcome.status == 2 && words.iter().all(|word| outcome.stderr.contains(word)),
            "{arguments}: {outcome:?}"
        );
    }
}

#[test]
fn a_run_that_diverges_exits_1_and_says_why() {
    let flags = "--set optimizer.kind=sgd --set optimizer.lr=1000 --set optimizer.weight_decay=1000 --set train.steps=40";
    let outcome = Folder::with_config(SMALL).run(&format!("config.toml {flags}"));
    assert!(outcome.status == 1 && outcome.stderr.contains("NaN or infinite"), "{outcome:?}");
}
