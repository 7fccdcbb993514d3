//! The budget, as the operating system sees it.

use crate::folder::{Folder, MIB};
use serde_json::Value;

fn resnet(kind: &str, rows: usize, size: &str) -> Folder {
    Folder::with_config(&format!(
        "[model]\nkind = '{kind}'\nclasses = 7\n[data]\nkind = 'synthetic'\nbatch_size = {rows}\nimage_size = {size}
        validation_fraction = 0.1\n[optimizer]\nkind = 'sgd'\nmomentum = 0.9\n[train]\nsteps = 1"
    ))
}

fn seq2seq(rows: usize, length: usize, vocab: usize, hidden: usize) -> Folder {
    Folder::with_config(&format!(
        "[model]\nkind = 'seq2seq'\nvocab = {vocab}\nembedding = 19\nhidden = {hidden}\nattention = 37\ndropout = 0.1
        [data]\nkind = 'synthetic'\nbatch_size = {rows}\nmax_length = {length}\nvalidation_fraction = 0.1
        [optimizer]\nkind = 'adam'\n[train]\nsteps = 1"
    ))
}

fn bytes(report: &Value, key: &str) -> u64 {
    report[key].as_u64().unwrap()
}

fn holds_every_budget(folder: &Folder) {
    let run = |rest: String| folder.run(&format!("config.toml --json --device cpu {rest}"));
    let plan = |rest: String| folder.run(&format!("plan config.toml --json --device cpu {rest}")).json();
    let minimum = bytes(&plan(String::new()), "minimum_budget_bytes");
    let most = bytes(&plan("--mode baseline".into()), "predicted_peak_bytes");
    assert!(minimum + 8 * MIB < most);

    let refused = run(format!("--budget {}", minimum - 1));
    assert_eq!(refused.status, 3);
    assert!(refused.stderr.contains(&format!("the minimum is {} MiB", minimum / MIB)), "{}", refused.stderr);
    assert!(
        refused.peak < 32 * MIB && !folder.path("checkpoints").exists(),
        "a refusal allocates and writes nothing"
    );

    let ratios = (0..=12).map(|i| plan(format!("--budget {}", minimum + (most - minimum) * i / 12)));
    let ratios: Vec<f64> = ratios.map(|plan| plan["predicted_time_ratio"].as_f64().unwrap()).collect();
    assert!(ratios.is_sorted_by(|a, b| a >= b) && ratios[0] > ratios[12], "{ratios:?}");
    // With bf16 instructions, 16 bits are faster than the baseline.
    let in_f32 = plan(format!("--budget {most} --mode checkpoint"));
    assert!(ratios[12] <= 1.0 && in_f32["predicted_time_ratio"] == 1.0, "{ratios:?}");
    let least_in_f32 = plan("--budget min --mode checkpoint".into());
    assert!(least_in_f32["predicted_time_ratio"].as_f64().unwrap() > 1.0);

    for budget in [minimum, (minimum + most) / 2] {
        let outcome = run(format!("--budget {budget}"));
        let (report, peak) = (outcome.json(), outcome.peak);
        let predicted = bytes(&report, "predicted_peak_bytes");
        assert!(
            peak <= predicted && predicted <= budget,
            "peak {peak}, predicted {predicted}, budget {budget}"
        );
        // The overhead allows for the most code that can be resident. How much is depends on the page cache.
        let spare = bytes(&report["plan"]["peak"], "overhead") / 3 * 2;
        assert!(predicted - peak < predicted / 20 + spare, "peak {peak}, predicted {predicted}");
        assert!(peak.abs_diff(bytes(&report, "peak_bytes")) < MIB);
        assert!(!outcome.stderr.contains("planned again"));
    }
}

#[test]
fn resnet18_holds_every_budget() {
    holds_every_budget(&resnet("resnet18", 13, "[101, 135]"));
}

#[test]
fn resnet50_holds_every_budget() {
    holds_every_budget(&resnet("resnet50", 5, "[107, 91]"));
}

#[test]
fn a_seq2seq_with_a_large_vocabulary_holds_every_budget() {
    holds_every_budget(&seq2seq(43, 23, 20011, 65));
}

#[test]
fn a_seq2seq_with_long_rows_holds_every_budget() {
    holds_every_budget(&seq2seq(7, 331, 53, 131));
}

#[test]
fn memory_is_flat_over_500_steps_of_mixed_lengths() {
    let folder = Folder::with_config(
        "[model]\nkind = 'seq2seq'\nembedding = 8\nhidden = 24\nattention = 16
        [data]\nkind = 'pairs'\ntrain = 'sample:cmudict'\nbatch_size = 24\nmax_length = 24\n[optimizer]\nkind = 'adam'",
    );
    let [short, long] = [20, 500].map(|steps| {
        let outcome =
            folder.run(&format!("config.toml --json --device cpu --budget min --set train.steps={steps}"));
        assert!(outcome.peak <= bytes(&outcome.json(), "budget_bytes"));
        outcome.peak
    });
    assert!(long < short + MIB, "{short} after 20 steps, {long} after 500");
}

#[test]
fn five_thousand_time_steps_train_within_their_minimum() {
    let settings = "--set data.max_length=5000 --set model.attention=1 --set data.validation_fraction=";
    let folder = seq2seq(1, 1, 5, 2);
    // Attention is quadratic, so the rows are long on one side only.
    let long = |name: &str, length| {
        (
            name.to_owned(),
            candle_core::Tensor::ones((1, length), candle_core::DType::U32, &candle_core::Device::Cpu)
                .unwrap(),
        )
    };
    candle_core::safetensors::save(
        &[long("inputs", 3), long("targets", 5000)].into(),
        folder.path("rows.safetensors"),
    )
    .unwrap();
    let outcome = folder.run(&format!("config.toml --json --device cpu --budget min {settings} --set data.kind=tensors --set data.train=rows.safetensors"));
    let report = outcome.json();
    assert!(report["losses"][0].as_f64().unwrap() > 0.0 && outcome.peak <= bytes(&report, "budget_bytes"));
    assert!(
        report["plan"]["blocks"]
            .as_array()
            .unwrap()
            .iter()
            .any(|block| block["forward_passes"].as_u64() > Some(1))
    );
}
