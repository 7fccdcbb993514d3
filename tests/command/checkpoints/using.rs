//! `eval`, `predict` and `inspect`, and the checkpoints of earlier releases.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

use super::reversing;
use crate::folder::{Folder, MIB};

fn piped(folder: &Folder, arguments: &str, input: &str) -> String {
    let mut child = folder.command(arguments).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// Never write `format-1` again: a new format gets a folder of its own beside it.
#[test]
fn a_checkpoint_in_format_1_still_opens_predicts_and_resumes() {
    let saved = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/saved/format-1");
    let folder = Folder::with_config(&std::fs::read_to_string(saved.join("config.toml")).unwrap());
    std::os::unix::fs::symlink(saved, folder.path("old")).unwrap();

    let about = folder.run("inspect old --json").json();
    assert_eq!((&about["format"], &about["step"]), (&json!(1), &json!(600)));
    let loss = number(&folder.run("eval old --json").json()["loss"]);
    assert!((loss - number(&about["validation"]["loss"])).abs() < 1e-4, "{loss}");
    assert_eq!(piped(&folder, "predict old", "b a t\nm i l k\n"), "B AE1 T\nM IH1 L K\n");
    let losses =
        folder.run("config.toml --json --resume-from old --set train.steps=603").json()["losses"].take();
    for (step, expected) in [1.60839, 1.57740, 1.36188].into_iter().enumerate() {
        assert!((number(&losses[step]) - expected).abs() < 1e-3, "{losses}");
    }
}

#[test]
fn eval_repeats_the_runs_figures_without_its_optimizer_state_or_training_data() {
    let folder = reversing();
    let trained = folder.run("config.toml --json").json();
    for file in ["run/step-00000012/optimizer.safetensors", "train.tsv"] {
        std::fs::remove_file(folder.path(file)).unwrap();
    }
    let outcome = folder.run("eval run --json --budget min");
    let result = outcome.json();
    assert_eq!(json!({ "loss": result["loss"], "accuracy": result["accuracy"] }), trained["validation"]);
    assert!(Some(outcome.peak) <= result["budget_bytes"].as_u64(), "{outcome:#?}");
    folder.run("eval run --budget 2MiB").expect(3, &["the minimum is", "data.batch_size"]);
    folder.run("eval train.tsv").expect(2, &["train.tsv"]);

    let about = folder.run("inspect run").expect(0, &[]).stdout;
    assert!(
        ["12 of 12", "cannot resume", "step-00000008"].iter().all(|fact| about.contains(fact)),
        "{about}"
    );
}

#[test]
fn predict_gives_back_what_was_learnt_one_line_for_each_line() {
    let folder = reversing();
    let pairs = "1\t1\n12\t21\n231\t132\n3321\t1233\n";
    folder.write("train.tsv", pairs);
    folder.write("valid.tsv", pairs);
    let settings =
        "--set model.dropout=0 --set train.steps=150 --set optimizer.lr=0.05 --set checkpoint.every=150";
    assert_eq!(folder.run(&format!("config.toml --json {settings}")).json()["validation"]["accuracy"], 1.0);
    assert_eq!(piped(&folder, "predict run", "\u{feff}3321\r\n\r\n1\r\n231"), "1233\n\n1\n132\n");
    // The last goes on alone once the others have ended.
    assert_eq!(piped(&folder, "predict run", "1\n12\n1\n1\n3321\n"), "1\n21\n1\n1\n1233\n");
    let answers = folder.run("predict run 12 1237 --json").expect(0, &["not in the vocabulary"]).json();
    assert_eq!(answers["predictions"][0], json!({ "input": "12", "output": "21" }));
}

#[test]
fn predict_ranks_classes_as_eval_scores_them_in_little_more_memory_than_the_weights() {
    let folder = Folder::with_config(
        r#"model = { kind = "resnet18" }
        data = { kind = "images", train = "photos", validation = "photos", image_size = 16, batch_size = 4 }
        optimizer = { kind = "adam" }
        train = { steps = 1 }
        plan = { mode = "baseline" }
        checkpoint = { dir = "run" }"#,
    );
    let photos = ["photos/ant/0.png", "photos/ant/1.png", "photos/bee/2.png", "photos/cat/3.png"];
    for (photo, shade) in photos.into_iter().zip([0, 80, 160, 240]) {
        std::fs::create_dir_all(folder.path(photo).parent().unwrap()).unwrap();
        let pixel = |x, y| image::Rgb([shade, (x * y) as u8, 255 - shade]);
        image::RgbImage::from_fn(20, 24, pixel).save(folder.path(photo)).unwrap();
    }
    let trained = folder.run("config.toml --json").json();
    let loss = number(&trained["validation"]["loss"]);

    let outcome = folder.run(&format!("predict run --json {}", photos.join(" ")));
    let weights = folder.path("run/step-00000001/model.safetensors").metadata().unwrap().len();
    // One packed layer, and the program, of which the page cache decides how much is resident. A second copy of the
    // weights would take 43 MiB.
    let program = number(&trained["plan"]["peak"]["overhead"]) as u64;
    assert!(outcome.peak < weights + 9 * MIB + program, "{} for {weights}", outcome.peak);
    let mut mean = 0.0;
    for (photo, answer) in photos.iter().zip(outcome.json()["predictions"].as_array().unwrap()) {
        let classes = answer["classes"].as_array().unwrap();
        assert!(classes.len() == 3 && classes.is_sorted_by_key(|class| -number(&class["probability"])));
        let own = classes.iter().find(|class| class["class"] == photo[7..10]).unwrap();
        mean -= number(&own["probability"]).ln() / 4.0;
    }
    assert!((mean - loss).abs() < 1e-4, "{mean} and {loss}");

    let mixed =
        folder.run("predict run config.toml photos/bee/2.png --top 1").expect(2, &["config.toml", "1 of 2"]);
    assert_eq!(mixed.stdout.lines().count(), 2, "{mixed:#?}");
}
