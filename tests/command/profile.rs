//! The commands that answer questions about memory.

use crate::folder::{Folder, MIB};
use serde_json::Value;

const RESNET: &str = r#"
model = { kind = "resnet18", classes = 5 }
data = { kind = "synthetic", image_size = 64, batch_size = 16 }
optimizer = { momentum = 0.9 }
train = { steps = 2 }
"#;

const SEQ2SEQ: &str = r#"
model = { kind = "seq2seq", embedding = 8, hidden = 64, attention = 16, dropout = 0.1 }
data = { kind = "pairs", train = "sample:cmudict", batch_size = 96, max_length = 24 }
optimizer = { kind = "adam" }
train = { steps = 2 }
"#;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a Value> {
    list(rows).iter().map(|row| &row[key]).collect()
}

/// Each span lies inside those that are open at its start, and there are spans of each of `kinds`.
fn assert_nested(trace: &Value, kinds: &[&str]) {
    let spans: Vec<_> = list(&trace["traceEvents"]).iter().filter(|event| event["ph"] == "X").collect();
    let mut open: Vec<u64> = Vec::new();
    for span in &spans {
        let (start, end) = (number(&span["ts"]), number(&span["ts"]) + number(&span["dur"]));
        open.retain(|&outer| outer > start);
        assert!(open.iter().all(|&outer| end <= outer), "{span}");
        open.push(end);
    }
    assert!(kinds.iter().all(|kind| spans.iter().any(|span| span["cat"] == *kind)));
}

#[test]
fn a_profile_is_of_the_steps_that_training_takes_and_stays_inside_the_minimum_budget() {
    for config in [RESNET, SEQ2SEQ] {
        let (folder, flags) = (Folder::with_config(config), "config.toml --json --device cpu --budget min");
        let outcome = folder.run(&format!("profile {flags} --steps 2 --report page.html --trace trace.json"));
        let (report, written) = (outcome.json(), folder.path("checkpoints").exists());
        assert!(outcome.peak <= number(&report["budget_bytes"]) && !written, "{}", outcome.peak);

        let trace = &report["trace"];
        for slice in list(&trace["timeline"]) {
            let total = number(&slice["total_bytes"]);
            assert_eq!(slice["categories"].as_object().unwrap().values().map(number).sum::<u64>(), total);
            let predicted = number(&slice["predicted_bytes"]);
            assert!(total + number(&slice["program_bytes"]) <= predicted, "{slice}");
            let arrays = predicted - number(&report["plan"]["peak"]["overhead"]);
            assert!(arrays.abs_diff(total) < MIB, "{arrays} predicted for {slice}");
        }
        assert!(list(&trace["timeline"]).iter().any(|slice| slice["recomputed"] == true));
        assert_eq!(
            column(&trace["phases"], "phase"),
            ["loading", "forward", "loss", "backward", "optimizer"]
        );
        let highest = column(&trace["phases"], "peak_allocated_bytes").into_iter().map(number).max();
        assert_eq!(highest, trace["peak"]["total_bytes"].as_u64());
        let chrome = serde_json::from_slice(&std::fs::read(folder.path("trace.json")).unwrap()).unwrap();
        assert_nested(&chrome, &["step", "phase", "block", "layer"]);

        let trained = folder.run(&format!("{flags} --report page.html"));
        assert!(trained.peak <= number(&report["budget_bytes"]), "{}", trained.peak);
        assert!(column(&report["steps"], "loss").into_iter().eq(list(&trained.json()["losses"])));
    }
}

#[test]
fn the_layer_table_gives_each_outputs_size_and_the_advice_names_the_peaks_block() {
    let folder = Folder::with_config(RESNET);
    let outcome = folder.run("profile config.toml --device cpu --mode baseline --steps 1");
    let row = |start: &str| {
        let line = outcome.stdout.lines().find(|line| line.trim_start().starts_with(start));
        line.unwrap_or_else(|| panic!("{outcome:#?}")).split_whitespace().collect::<Vec<_>>().join(" ")
    };
    assert!(row("conv1 (conv)").contains("f32 16x32x32x64 4 MiB 4.0 MiB"), "{}", outcome.stdout);
    assert!(row("layer1.1.conv2 (conv)").contains("f32 16x16x16x64 1 MiB 1.0 MiB"), "{}", outcome.stdout);
    assert!(row("The peak,").contains("in the backward of "), "{}", outcome.stdout);
}

#[test]
fn each_row_of_a_sweep_is_the_plan_that_its_budget_gets() {
    let folder = Folder::with_config(RESNET);
    let plan = |flags: &str| {
        folder.run(&format!("plan config.toml --json --device cpu --set data.batch_size=64 {flags}")).json()
    };
    let whole = plan("--sweep");
    let rows = list(&whole["sweep"]);
    let last = rows.last().unwrap();
    assert!(rows.len() > 4 && rows[0]["budget_bytes"] == whole["minimum_budget_bytes"]);
    assert!(last["predicted_time_ratio"].as_f64().unwrap() <= 1.0 && last["recomputed_blocks"] == 0);
    // With bf16 instructions, 16 bits are faster than the baseline.
    let in_f32 = plan("--sweep --mode checkpoint");
    assert_eq!(list(&in_f32["sweep"]).last().unwrap()["predicted_time_ratio"], 1.0);
    for row in rows.iter().step_by(rows.len() / 4) {
        let alone = plan(&format!("--budget {}", row["budget_bytes"]));
        assert_eq!(alone["predicted_time_ratio"], row["predicted_time_ratio"]);
    }
}

#[test]
fn the_largest_batch_fits_and_one_more_does_not() {
    let (folder, plan) = (Folder::with_config(RESNET), "plan config.toml --json --device cpu --budget");
    let report = folder.run(&format!("{plan} 300MiB --max-batch")).json();
    assert_eq!(column(&report["max_batch"], "mode"), ["baseline", "amp", "checkpoint", "both", "auto"]);
    for row in list(&report["max_batch"]) {
        let (mode, largest) = (row["mode"].as_str().unwrap(), number(&row["batch_size"]));
        let status =
            |rows| folder.run(&format!("{plan} 300MiB --mode {mode} --set data.batch_size={rows}")).status;
        assert_eq!([largest, largest + 1].map(status), [0, 3], "{row}");
    }
    let none = folder.run(&format!("{plan} 64MiB --max-batch"));
    assert!(none.status == 3 && none.stderr.contains("no batch fits in 64 MiB"), "{none:#?}");
}

#[test]
fn the_longest_row_fits_and_a_longer_one_does_not() {
    let folder =
        Folder::with_config("model.kind = 'char-rnn'\ndata = { kind = 'synthetic', batch_size = 64 }");
    let plan = "plan config.toml --json --device cpu --budget 100MiB";
    let report = folder.run(&format!("{plan} --max-length")).json();
    for row in list(&report["max_length"]).iter().filter(|row| row["unbounded"] == false) {
        let (mode, longest) = (row["mode"].as_str().unwrap(), number(&row["max_length"]));
        let status =
            |length| folder.run(&format!("{plan} --mode {mode} --set data.max_length={length}")).status;
        assert_eq!([longest, longest + 1].map(status), [0, 3], "{row}");
    }
    assert!(
        number(&report["max_length"][4]["max_length"]) > 10 * number(&report["max_length"][0]["max_length"])
    );
    let images = Folder::with_config(RESNET).run("plan config.toml --max-length");
    assert!(images.status == 2 && images.stderr.contains("takes images"), "{images:#?}");
}

#[test]
fn a_plan_folds_like_layers_and_a_sweep_has_about_a_dozen_rows() {
    let config = format!("{}/benches/llama/llama.toml", env!("CARGO_MANIFEST_DIR"));
    let folder = Folder::with_config(&std::fs::read_to_string(&config).unwrap());
    std::fs::copy(config.replace("llama.toml", "config.json"), folder.path("config.json")).unwrap();
    let plan = folder.run("plan config.toml --device cpu --budget 64GiB").stdout;
    assert!(plan.contains("model.layers.{0-29}.mlp (30 blocks)") && plan.lines().count() < 30, "{plan}");
    let sweep = folder
        .run("plan config.toml --device cpu --sweep --set data.batch_size=1 --set data.max_length=4096")
        .stdout;
    let rows = sweep.lines().skip_while(|line| !line.contains("16-bit blocks")).skip(1).count();
    assert!((10..=13).contains(&rows), "{sweep}");
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_cpu_build_plans_for_a_card() {
    let folder = Folder::with_config(include_str!("../../configs/resnet18.toml"));
    let outcome = folder.run("plan config.toml --json --device cuda --mode baseline --budget 80GiB");
    let plan = outcome.json();
    let reserve = number(&plan["peak"]["overhead"]);
    // What a dry run of the CUDA build counts: see docs/cuda.md.
    assert_eq!([reserve, number(&plan["predicted_peak_bytes"]) - reserve].map(|n| n / MIB), [908, 2237]);
    assert!(outcome.stderr.contains("no card here") && outcome.peak < 64 * MIB, "{outcome:#?}");
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_work_and_a_failure_loses_no_file() {
    let folder = Folder::with_config(SEQ2SEQ);
    folder.write("old.html", "kept");
    let refusals = [
        ("config.toml --report absent/page.html", 2, "absent/page.html"),
        ("compare config.toml --report .", 2, "--report"),
        ("plan config.toml --report config.toml", 2, "already uses"),
        ("profile config.toml --report new.html --trace new.html", 2, "already uses"),
        ("profile config.toml --steps 0", 2, "--steps"),
        ("inspect . --report new.html", 2, "--report"),
        ("profile config.toml --budget 1MiB --report old.html --trace new.json", 3, "the minimum is"),
    ];
    for (arguments, status, words) in refusals {
        let outcome = folder.run(arguments);
        assert!(outcome.status == status && outcome.stderr.contains(words), "{arguments}: {outcome:#?}");
    }
    let read = |name| std::fs::read_to_string(folder.path(name)).unwrap();
    assert_eq!([read("old.html"), read("config.toml")], ["kept", SEQ2SEQ]);
    assert_eq!(folder.path("").read_dir().unwrap().count(), 2);
}
