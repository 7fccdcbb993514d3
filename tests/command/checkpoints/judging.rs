//! What `eval` says of a model beside its loss, and `predict` over folders and in CSV.

use std::path::Path;

use serde_json::{Value, json};

use super::reversing;
use crate::folder::Folder;

fn vit(data: &str) -> Folder {
    Folder::with_config(&format!(
        r#"model = {{ kind = "vit", config = "vit.json" }}
        data = {{ {data}, batch_size = 4 }}
        optimizer = {{ kind = "adam", lr = 0.01 }}
        train = {{ steps = 3 }}
        checkpoint = {{ dir = "run" }}"#
    ))
    .with_tiny_vit()
}

impl Folder {
    fn with_tiny_vit(self) -> Self {
        let sizes = json!({
            "model_type": "vit", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
            "num_attention_heads": 1, "image_size": 4, "patch_size": 2,
        });
        self.write("vit.json", sizes.to_string());
        self
    }

    fn add_photo(&self, name: &str, shade: u8) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let photo = image::RgbImage::from_pixel(4, 4, [shade, 255 - shade, 0].into());
        photo.save_with_format(self.path(name), image::ImageFormat::Png).unwrap();
    }
}

const CLASSES: [&str; 3] = ["=1+1", "bee", "cat,\"tabby\""];

/// A run on nine photos, whose classes overlap.
fn photographed() -> Folder {
    let folder = vit(r#"kind = "images", train = "photos", validation = "photos""#);
    for (number, shade) in [0, 20, 250, 110, 130, 10, 240, 255, 120].into_iter().enumerate() {
        folder.add_photo(&format!("photos/{}/{number}.png", CLASSES[number / 3]), shade);
    }
    folder.run("config.toml --set plan.mode=baseline").expect(0, &[]);
    folder
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn the_confusion_matrix_counts_what_predict_says_of_the_same_folder() {
    let folder = photographed();
    let mut expected = [[0; 3]; 3];
    let answers = folder.run("predict run photos --json").json();
    for (number, answer) in list(&answers["predictions"]).iter().enumerate() {
        assert_eq!(answer["input"], format!("photos/{}/{number}.png", CLASSES[number / 3]));
        expected[number / 3][answer["classes"][0]["index"].as_u64().unwrap() as usize] += 1;
    }
    let result = folder.run("eval run --json").json();
    assert_eq!(result["confusion_matrix"], json!(expected));
    for (index, class) in list(&result["classes"]).iter().enumerate() {
        assert!(class["class"] == CLASSES[index] && class["support"] == 3);
        assert_eq!(class["recall"], f64::from(expected[index][index]) / 3.0);
    }
    let text = folder.run("eval run").expect(0, &[]).stdout;
    assert!(["macro mean", "actual \\ predicted", "1: bee"].iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn csv_keeps_names_as_text_and_has_a_row_for_an_unreadable_image() {
    let folder = photographed();
    folder.add_photo("new/deep/\"a\",\nb", 0);
    folder.add_photo("new/.hidden.png", 0);
    folder.add_photo("@home.png", 0);
    folder.write("new/broken.jpg", "nothing");
    folder.write("new/notes.txt", "nothing");
    std::os::unix::fs::symlink("..", folder.path("new/deep/up")).unwrap();
    let answer = folder.run("predict run @home.png --json").json();
    let cells = |rank: usize| {
        let class = &answer["predictions"][0]["classes"][rank];
        let name =
            [r#""'=1+1""#, r#""bee""#, r#""cat,""tabby""""#][class["index"].as_u64().unwrap() as usize];
        format!("{name},{:.6}", class["probability"].as_f64().unwrap())
    };
    let ranked = [0, 1, 2].map(cells).join(",");

    let csv = folder
        .run("predict run @home.png new --csv")
        .expect(2, &["1 of 3", "ignored 1 file", "above it"])
        .stdout;
    let header = "input,class,probability,class_2,probability_2,class_3,probability_3,error";
    assert!(
        csv.starts_with(&format!("{header}\n\"'@home.png\",{ranked},\n\"new/broken.jpg\",,,,,,,\"new/")),
        "{csv}"
    );
    assert!(csv.ends_with(&format!("\"\n\"new/deep/\"\"a\"\",\nb\",{ranked},\n")), "{csv}");

    std::fs::create_dir(folder.path("empty")).unwrap();
    folder.run("predict run empty").expect(2, &["empty: there is no image"]);
    folder.run("predict run new --csv --json").expect(2, &["give one"]);
}

#[test]
fn many_classes_are_judged_inside_the_minimum_budget() {
    let folder =
        vit(r#"kind = "idx", train = "train-images-idx3-ubyte", validation = "train-images-idx3-ubyte""#);
    let rows = 1200_u32;
    let header = |kind: [u8; 4], dims: &[u32]| -> Vec<u8> {
        kind.into_iter().chain(dims.iter().flat_map(|dim| dim.to_be_bytes())).collect()
    };
    let pixels = (0..16 * rows).map(|place| (place * place % 251) as u8).collect();
    folder.write("train-images-idx3-ubyte", [header([0, 0, 8, 3], &[rows, 4, 4]), pixels].concat());
    let labels = (0..rows).flat_map(|row| (10 * row).to_be_bytes()).collect();
    folder.write("train-labels-idx1-ubyte", [header([0, 0, 12, 1], &[rows]), labels].concat());
    folder.run("config.toml --set train.steps=0 --set data.batch_size=100").expect(0, &[]);

    let outcome =
        folder.run("eval run --json --budget min --report page.html").expect(0, &["never predicted"]);
    let result = outcome.json();
    assert!(
        Some(outcome.peak) <= result["budget_bytes"].as_u64(),
        "{} {}",
        outcome.peak,
        result["budget_bytes"]
    );
    assert!(list(&result["classes"]).len() >= rows as usize && result["confusion_matrix"].is_null());
    let counts = list(&result["confusion"]).iter().map(|cell| cell["count"].as_u64().unwrap());
    assert_eq!(counts.sum::<u64>(), u64::from(rows));
    assert!(folder.path("page.html").metadata().unwrap().len() < 100 << 10);
}

/// The outputs are `B AE1 T` and `M IH1 L K`. The chrF is sacreBLEU's of them, against the targets as they are written.
#[test]
fn a_translator_is_judged_by_whole_targets_with_their_unknown_words() {
    let folder = Folder::with_config("");
    let saved = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/saved/format-1");
    std::os::unix::fs::symlink(saved, folder.path("old")).unwrap();
    let long = "B AE1 T ".repeat(40);
    folder.write(
        "test.tsv",
        format!("b a t\tB  AE1 T\nm i l k\tM Ïh L K\nb a t\t{long}\nm i l k\tM IH1 L K\n"),
    );
    let result =
        folder.run("eval old --json --set data.validation=test.tsv").expect(0, &["truncated"]).json();
    assert_eq!(result["exact_match"], 0.5);
    assert!((result["chrf"].as_f64().unwrap() - 5.37339318723107).abs() < 1e-9, "{result}");
    assert_eq!(result["perplexity"], result["loss"].as_f64().unwrap().exp());
}

#[test]
fn translations_in_csv_keep_their_inputs() {
    let folder = reversing();
    folder.run("config.toml --set train.steps=0").expect(0, &[]);
    let output = folder.run("predict run =7,\"").expect(0, &[]).stdout;
    let csv = folder.run("predict run =7,\" --csv").expect(0, &[]).stdout;
    assert_eq!(csv, format!("input,output\n\"'=7,\"\"\",\"{}\"\n", output.trim_end()));
    folder.run("predict run ./run").expect(2, &["this model takes texts"]);
}

#[test]
fn weights_that_are_used_as_they_are_get_their_crop_when_they_predict() {
    let folder = Folder::with_config(
        r#"model = { kind = "resnet18", classes = 2 }
        data = { kind = "synthetic", image_size = 8, batch_size = 2 }
        train = { steps = 0 }"#,
    );
    folder.run("config.toml --set checkpoint.dir=first").expect(0, &[]);
    std::fs::rename(folder.path("first/step-00000000/model.safetensors"), folder.path("model.safetensors"))
        .unwrap();
    folder.write("config.json", json!({ "pretrained_cfg": { "crop_pct": 0.95 } }).to_string());
    folder.run("config.toml --set checkpoint.dir=run --set model.weights=model.safetensors").expect(0, &[]);
    let pixel = |x, y| image::Rgb([(7 * x) as u8, (x * y) as u8, 0]);
    image::RgbImage::from_fn(36, 12, pixel).save(folder.path("photo.png")).unwrap();
    let answer = |flags: &str| {
        folder.run(&format!("predict run photo.png --json {flags}")).json()["predictions"].take()
    };
    assert_eq!(answer(""), answer("--set data.resize=crop --set data.crop_fraction=0.95"));
    assert_ne!(answer(""), answer("--set data.resize=stretch"));
}
