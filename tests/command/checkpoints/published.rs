//! Models that no run holds are judged and used as a run's are, and a run reports the score that it starts from.

use serde_json::{Value, json};

use crate::folder::Folder;

const REVIEWS: &str = "text,label\ngood film,pos\nbad,neg\nbad film,neg\nso good,pos\nso so,neg\n";

fn scores(json: &Value) -> [f64; 2] {
    ["loss", "accuracy"].map(|key| json[key].as_f64().unwrap_or_else(|| panic!("{json}")))
}

#[track_caller]
fn assert_close(found: [f64; 2], expected: [f64; 2]) {
    assert!((found[0] - expected[0]).abs() < 1e-5 && found[1] == expected[1], "{found:?}, {expected:?}");
}

#[test]
fn an_export_scores_as_its_run_and_the_next_run_starts_from_that_score() {
    let folder = Folder::with_config(
        "data = { train = 'text', validation = 'held', max_length = 8 }\ntrain.steps = 1\nplan.mode = 'baseline'",
    );
    folder.write("text", "the cat sat on the mat. ");
    folder.write("held", "a cat and a rat");
    let first = folder
        .run("config.toml --json --set model.config=sample:tiny-llama --set checkpoint.dir=first")
        .json();
    assert_eq!(first["starting_validation"], Value::Null);
    folder.run("export first model").expect(0, &[]);
    folder.run("eval model").expect(2, &["--set data.validation=PATH"]);
    let judged = folder.run("eval model --json --set data.validation=held --set data.max_length=8").json();
    let narrow =
        folder.run("eval model --json --set data.validation=held --set data.max_length=8 --mode amp").json();
    let change = narrow["loss"].as_f64().unwrap() / judged["loss"].as_f64().unwrap() - 1.0;
    assert!(change != 0.0 && change.abs() < 0.02, "{change}");
    assert_close(scores(&judged), scores(&first["validation"]));

    let next = "config.toml --json --set model.weights=model --set checkpoint.dir=next";
    let started = folder.run(next).expect(0, &["validation at the start: "]).json();
    assert_close(scores(&started["starting_validation"]), scores(&judged));
    assert_ne!(started["validation"], started["starting_validation"]);
    let resumed = folder.run(&format!("{next} --resume --set train.steps=2")).json();
    assert_eq!(resumed["starting_validation"], started["starting_validation"]);
}

#[test]
fn a_classifiers_classes_are_found_by_name_or_by_number() {
    let folder = Folder::with_config(
        "model.config = 'sample:tiny-bert'\ndata = { train = 'named.csv', validation = 'named.csv' }
         train.steps = 0\nplan.mode = 'baseline'\ncheckpoint.dir = 'run'",
    );
    folder.write("named.csv", REVIEWS);
    folder.write("numbered.csv", REVIEWS.replace("neg", "0").replace("pos", "1"));
    folder.write("others.csv", REVIEWS.replace("neg", "2"));
    let expected = scores(&folder.run("config.toml --json").json()["validation"]);
    folder.run("export run model").expect(0, &[]);
    for (file, notices) in [("named.csv", &[][..]), ("numbered.csv", &["matched by their numbers"])] {
        let judged =
            folder.run(&format!("eval model --json --set data.validation={file}")).expect(0, notices).json();
        assert_close(scores(&judged), expected);
        assert_eq!(
            [&judged["classes"][0]["class"], &judged["classes"][0]["support"]],
            [&json!("neg"), &json!(3)]
        );
    }
    folder
        .run("eval model --set data.validation=others.csv")
        .expect(2, &["the model has no class called `2`"]);
    folder.run("eval run --set data.validation=numbered.csv").expect(2, &["has no class called `1`"]);
}

#[test]
fn a_resnet_from_timm_has_its_own_classes_and_way_of_preparing_images() {
    let images = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parquet/images.parquet");
    let folder = Folder::with_config(
        "model.kind = 'resnet18'\ntrain.steps = 0\nplan.mode = 'baseline'\ncheckpoint.dir = 'run'
         data = { train = 'images', validation = 'images', image_size = 4, mean = 0.1, std = 0.2 }",
    );
    std::fs::copy(images, folder.path("images")).unwrap();
    image::RgbImage::from_pixel(4, 4, [9, 99, 199].into()).save(folder.path("a.png")).unwrap();
    let run = folder.run("config.toml --json").json();
    std::fs::create_dir(folder.path("timm")).unwrap();
    let weights = folder.path(run["checkpoint"].as_str().unwrap()).join("model.safetensors");
    std::fs::hard_link(weights, folder.path("timm/model.safetensors")).unwrap();
    let settings =
        json!({ "input_size": [3, 4, 4], "crop_pct": 1.0, "mean": [0.1, 0.1, 0.1], "std": [0.2, 0.2, 0.2] });
    let description =
        json!({ "architecture": "resnet18", "label_names": ["Light", "Dark"], "pretrained_cfg": settings });
    folder.write("timm/config.json", description.to_string());

    let judged = folder.run("eval timm --json --set data.validation=images").json();
    let [loss, accuracy] = scores(&judged);
    assert_close([loss, accuracy], scores(&run["validation"]));
    assert_eq!(judged["classes"][1]["class"], "Dark");
    let [own, expected] = ["timm", "run"].map(|source| {
        let answer = folder.run(&format!("predict {source} a.png --json")).json();
        answer["predictions"][0]["classes"].to_string()
    });
    assert_eq!(own.to_lowercase(), expected);
    assert!(own.contains("Dark"), "{own}");
}
