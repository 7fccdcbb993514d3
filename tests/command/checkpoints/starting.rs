//! Weights keep their meaning when a new run starts from them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;

use candle_core::{Device, Tensor};
use serde_json::{Value, json};

use crate::folder::{Folder, MIB};

const FIRST: &str = "first/step-00000000";
const SECOND: &str = "second/step-00000000";
const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "model.embed_tokens.weight";

impl Folder {
    fn tensors(&self, checkpoint: &str) -> HashMap<String, Tensor> {
        candle_core::safetensors::load(self.path(checkpoint).join("model.safetensors"), &Device::Cpu).unwrap()
    }

    fn rows(&self, checkpoint: &str, tensor: &str) -> Vec<Vec<f32>> {
        let tensor = &self.tensors(checkpoint)[tensor];
        tensor.reshape((tensor.dims()[0], ())).unwrap().to_vec2().unwrap()
    }

    fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Saves the starting weights as they are, in the run called `name`. Gives standard error.
    fn save_start(&self, name: &str, flags: &str) -> String {
        let arguments =
            format!("config.toml --overwrite --set train.steps=0 --set checkpoint.dir={name} {flags}");
        self.run(&arguments).expect(0, &[]).stderr
    }

    /// Each row of `tensor` in the second run is the first run's with the same name, or else none of the first run's.
    #[track_caller]
    fn assert_rows_follow(&self, tensor: &str, [before, after]: &[Vec<String>; 2]) {
        let [old, new] = [FIRST, SECOND].map(|checkpoint| self.rows(checkpoint, tensor));
        assert_eq!([old.len(), new.len()], [before.len(), after.len()]);
        for (name, row) in after.iter().zip(&new) {
            match before.iter().position(|known| known == name) {
                Some(place) => assert_eq!(*row, old[place], "{tensor}: {name}"),
                None => assert!(!old.contains(row) && row.iter().any(|&x| x != 0.0), "{tensor}: {name}"),
            }
        }
    }

    /// The list at `pointer` in both runs' labels, after some `reserved` ids.
    fn names(&self, pointer: &str, reserved: usize) -> [Vec<String>; 2] {
        [FIRST, SECOND].map(|checkpoint| {
            let labels = self.read_json(&format!("{checkpoint}/labels.json"));
            let names = match labels.pointer(pointer).unwrap() {
                Value::String(alphabet) => alphabet.chars().map(String::from).collect(),
                list => serde_json::from_value::<Vec<String>>(list.clone()).unwrap(),
            };
            (0..reserved).map(|id| format!("<{id}>")).chain(names).collect()
        })
    }
}

#[test]
fn both_vocabularies_keep_their_rows_however_the_checkpoint_is_named() {
    let folder = Folder::with_config(
        "model = { kind = 'seq2seq', embedding = 4, hidden = 4, attention = 4 }
         data = { kind = 'pairs', train = 'old.tsv' }",
    );
    folder.write("old.tsv", "a a a b b c\tx x x y y z\n");
    // As many source words as before, and more target words.
    folder.write("new.tsv", "d d d c c a\tz z z z v v v w w x\n");
    folder.save_start("first", "--set seed=1");
    for weights in ["first", FIRST, &format!("{FIRST}/model.safetensors")] {
        let said =
            folder.save_start("second", &format!("--set data.train=new.tsv --set model.weights={weights}"));
        assert!(
            said.contains("source tokens are matched to the weights' by name: 2 kept with their rows, 1 new"),
            "{said}"
        );
        assert!(said.contains("2 kept with their rows, 2 new with fresh rows, 1 dropped"), "{said}");
        folder.assert_rows_follow("source_embedding.weight", &folder.names("/text/source", 3));
        for tensor in ["target_embedding.weight", "output.weight", "output.bias"] {
            folder.assert_rows_follow(tensor, &folder.names("/text/target", 3));
        }
    }

    let flags = "config.toml --json --set data.train=new.tsv --set model.weights=first --set train.steps=1 \
                 --mode baseline";
    let said = |command: &str| {
        folder.run(&format!("{command} {flags}")).expect(0, &["2 new with fresh rows"]).json()
    };
    let loss = said("train")["losses"][0].clone();
    assert_eq!(said("profile --steps 1")["steps"][0]["loss"], loss);
    assert_eq!(said("compare")["runs"][0]["final_loss"], loss);
    assert_eq!(said("plan")["weights_checked"], true);

    assert!(!folder.save_start("second", "--set model.weights=first").contains("matched"));
    std::fs::copy(folder.path(FIRST).join("model.safetensors"), folder.path("bare.safetensors")).unwrap();
    assert!(
        folder.save_start("second", "--set model.weights=bare.safetensors").contains("in the same order")
    );
}

#[test]
fn a_large_vocabulary_is_matched_within_the_least_budget_of_a_small_one() {
    let folder = Folder::with_config(
        "model = { kind = 'seq2seq', embedding = 16, hidden = 2, attention = 2 }
         data = { kind = 'pairs', train = 'old.tsv', batch_size = 1, max_length = 20 }",
    );
    let line =
        |first: u32| (first..first + 20).map(|word| format!("{word:032} ")).collect::<String>() + "\tx\n";
    let mut file = File::create(folder.path("old.tsv")).unwrap();
    for first in (0..200_000).step_by(20) {
        file.write_all(line(first).as_bytes()).unwrap();
    }
    folder.write("new.tsv", line(199_990));
    folder.save_start("first", "");

    let train = "config.toml --json --budget min --set data.train=new.tsv";
    let afresh = folder.run(train);
    let started = folder
        .run(&format!("{train} --set model.weights=first"))
        .expect(0, &["10 kept with their rows, 10 new"]);
    // The stored names are 6 MiB, and the stored embedding is 12.
    assert!(started.peak < afresh.peak + 3 * MIB, "{} against {}", started.peak, afresh.peak);
    assert!(Some(started.peak) <= started.json()["budget_bytes"].as_u64());
}

#[test]
fn characters_keep_their_rows() {
    let folder = Folder::with_config(
        "model = { kind = 'char-rnn', embedding = 4, hidden = 4 }\ndata = { kind = 'text', train = 'old.txt' }",
    );
    folder.write("old.txt", "the café\n");
    folder.save_start("first", "--set seed=1");
    for text in ["she café\n", "a \"zebra\" é猫"] {
        folder.write("new.txt", text);
        folder.save_start("second", "--set data.train=new.txt --set model.weights=first");
        for tensor in ["embedding.weight", "output.weight", "output.bias"] {
            folder.assert_rows_follow(tensor, &folder.names("/characters/alphabet", 0));
        }
    }
}

#[test]
fn classes_keep_their_rows() {
    let folder = Folder::with_config(
        "model.kind = 'resnet18'\ndata = { kind = 'images', train = 'old', image_size = 8, batch_size = 4 }",
    );
    for class in ["old/bee", "old/cat", "old/dog", "new/ant", "new/bee", "new/dog", "new/eel"] {
        std::fs::create_dir_all(folder.path(class)).unwrap();
        image::RgbImage::new(8, 8).save(folder.path(class).join("0.png")).unwrap();
    }
    folder.save_start("first", "--set seed=1");
    let said = folder.save_start("second", "--set data.train=new --set model.weights=first");
    assert!(said.contains("2 kept with their rows, 2 new with fresh rows, 1 dropped"), "{said}");
    for tensor in ["fc.weight", "fc.bias"] {
        folder.assert_rows_follow(tensor, &folder.names("/classes/names", 0));
    }
    let deeper = "plan config.toml --set model.weights=first --set model.kind=resnet34";
    folder.run(deeper).expect(2, &["is missing", "seems to hold a resnet18"]);
}

fn tokenizer(words: &[&str]) -> String {
    let vocab: HashMap<_, _> = words.iter().zip(0..).collect();
    let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "a" });
    json!({ "version": "1.0", "added_tokens": [], "pre_tokenizer": { "type": "WhitespaceSplit" }, "model": model })
        .to_string()
}

/// A folder in which `base` is a tiny Llama with an output layer of its own, as `first` is.
fn llama() -> Folder {
    let folder = Folder::with_config(
        "model = { kind = 'causal-lm', weights = 'base' }
         data = { kind = 'text', train = 'text.txt', batch_size = 2, max_length = 4, validation_fraction = 0.25 }
         train.steps = 2\noptimizer = { kind = 'adam', lr = 0.01 }",
    );
    folder.write("text.txt", "a b c d b d a c ".repeat(4));
    std::fs::create_dir(folder.path("base")).unwrap();
    folder.write("base/tokenizer.json", tokenizer(&["a", "b", "c", "d"]));
    describe(&folder, json!({}));
    folder.save_start("first", "--set model.weights= --set model.config=base --set seed=1");
    replace_weights(&folder, |_| {});
    folder
}

/// Writes `base/config.json` with some keys changed.
fn describe(folder: &Folder, changes: Value) {
    let mut sizes = json!({
        "model_type": "llama", "vocab_size": 4, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2,
        "num_attention_heads": 2, "initializer_range": 0.5,
    });
    sizes.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write("base/config.json", sizes.to_string());
}

fn replace_weights(folder: &Folder, change: impl FnOnce(&mut HashMap<String, Tensor>)) {
    let mut tensors = folder.tensors(FIRST);
    change(&mut tensors);
    candle_core::safetensors::save(&tensors, folder.path("base/model.safetensors")).unwrap();
}

#[test]
fn a_stored_output_layer_wins_over_the_tied_flag_in_every_later_use() {
    let folder = llama();
    let untied = folder.run("config.toml --json --set train.steps=4").json();
    describe(&folder, json!({ "tie_word_embeddings": true }));
    assert_eq!(folder.run("plan config.toml --json").json()["peak"], untied["plan"]["peak"]);

    let train = "config.toml --json --set checkpoint.dir=run";
    let half = folder.run(train).expect(0, &[HEAD, "untied"]).json();
    assert_eq!(folder.read_json("run/step-00000002/config.json")["tie_word_embeddings"], false);
    assert_eq!(folder.run("eval run --json").json()["loss"], half["validation"]["loss"]);
    std::fs::remove_file(folder.path("base/model.safetensors")).unwrap();
    let whole = folder.run(&format!("{train} --resume --set train.steps=4")).json();
    assert_eq!(whole["validation"], untied["validation"]);
    let say = |run: &str| folder.run(&format!("predict {run} a --length 8")).expect(0, &[]).stdout;
    assert_eq!(say("run"), say(untied["checkpoint"].as_str().unwrap()));
}

#[test]
fn a_tied_model_loads_from_either_name_and_an_untied_one_needs_both() {
    let folder = llama();
    replace_weights(&folder, |tensors| drop(tensors.remove(HEAD)));
    folder.run("plan config.toml").expect(2, &[HEAD, "tie_word_embeddings"]);

    describe(&folder, json!({ "tie_word_embeddings": true }));
    let expected = folder.run("config.toml --json").json()["losses"].take();
    let changes: [fn(&mut HashMap<String, Tensor>); 3] = [
        |tensors| drop(tensors.insert(HEAD.into(), tensors[EMBEDDING].clone())),
        |tensors| {
            let embedding = tensors.remove(EMBEDDING).unwrap();
            tensors.insert(HEAD.into(), embedding);
        },
        |tensors| {
            *tensors = tensors
                .drain()
                .filter_map(|(name, x)| Some((name.strip_prefix("model.")?.into(), x)))
                .collect()
        },
    ];
    for change in changes {
        replace_weights(&folder, change);
        let outcome = folder.run("config.toml --json");
        assert!(outcome.json()["losses"] == expected && !outcome.stderr.contains("note:"), "{outcome:#?}");
    }
    describe(&folder, json!({ "tie_word_embeddings": true, "num_hidden_layers": 1 }));
    folder.run("config.toml").expect(2, &["the model has no `layers.1."]);
}

#[test]
fn tokens_keep_their_rows_under_another_tokenizer() {
    let folder = llama();
    let names = [&["a", "b", "c", "d"][..], &["d", "new", "a", "c", "b"]];
    folder.write("base/tokenizer.json", tokenizer(names[1]));
    describe(&folder, json!({ "vocab_size": 5 }));
    let said = folder.save_start("second", "--set model.weights=first --set model.config=base");
    assert!(said.contains("4 kept with their rows, 1 new"), "{said}");
    for tensor in [EMBEDDING, HEAD] {
        folder
            .assert_rows_follow(tensor, &names.map(|words| words.iter().map(|&word| word.into()).collect()));
    }
}

#[test]
fn generation_stops_at_an_end_id_of_either_file() {
    let folder = llama();
    let first_word = || {
        folder.save_start("second", "");
        let answer = folder.run("predict second a --json --length 1").json();
        answer["predictions"][0]["output"].as_str().unwrap().trim().to_owned()
    };
    let id = "abcd".find(&first_word()).unwrap();
    let other = (id + 1) % 4;
    for (in_config, in_generation, stops) in [
        (other, json!([other, id]), true),
        (other, json!(id), true),
        (id, json!([other]), true),
        (other, json!(other), false),
    ] {
        describe(&folder, json!({ "eos_token_id": in_config }));
        folder.write("base/generation_config.json", json!({ "eos_token_id": in_generation }).to_string());
        assert_eq!(first_word().is_empty(), stops);
    }
    folder.write("base/generation_config.json", "{");
    folder.run("plan config.toml").expect(2, &["generation_config.json", "download the file again"]);
}

#[test]
fn a_model_for_another_task_is_no_language_model() {
    let folder = llama();
    for (changes, cause) in [
        (json!({ "architectures": ["LlamaForSequenceClassification"] }), "LlamaForSequenceClassification"),
        (json!({ "architectures": ["LlamaBiModel"] }), "LlamaBiModel"),
        (json!({ "is_causal": false }), "`is_causal`"),
    ] {
        describe(&folder, changes);
        for command in ["config.toml", "predict base a", "export base out"] {
            folder.run(command).expect(2, &[cause]);
        }
    }
}

#[test]
fn an_adapter_that_unties_the_output_or_serves_another_task_is_refused() {
    let folder = llama();
    replace_weights(&folder, |tensors| drop(tensors.remove(HEAD)));
    describe(&folder, json!({ "tie_word_embeddings": true }));
    folder.save_start("second", "--set lora.rank=2");
    let file = "adapter_model.safetensors";
    let mut tensors = candle_core::safetensors::load(folder.path(SECOND).join(file), &Device::Cpu).unwrap();
    tensors.insert(format!("base_model.model.{EMBEDDING}"), folder.tensors(FIRST)[HEAD].clone());
    std::fs::create_dir(folder.path("adapter")).unwrap();
    candle_core::safetensors::save(&tensors, folder.path("adapter").join(file)).unwrap();
    let with = |key: &str, value: Value| {
        let mut config = folder.read_json(&format!("{SECOND}/adapter_config.json"));
        config[key] = value;
        folder.write("adapter/adapter_config.json", config.to_string());
        folder.run("config.toml --set lora.weights=adapter")
    };
    with("modules_to_save", json!(["embed_tokens"])).expect(2, &["`modules_to_save`", "unties"]);
    with("task_type", json!("TOKEN_CLS")).expect(2, &["`task_type`", "TOKEN_CLS"]);
    // PEFT loads an embedding that is not listed in place, so it stays tied.
    with("modules_to_save", Value::Null).expect(0, &[]);
}

#[test]
fn plan_checks_the_weights_that_it_can_see_and_says_when_it_cannot() {
    let folder =
        Folder::with_config("model.kind = 'resnet18'\ndata = { kind = 'synthetic', image_size = 32 }");
    folder.write("pointer.bin", "version https://git-lfs.github.com/spec/v1\n");
    folder.run("plan config.toml --set model.weights=absent.pth").expect(2, &["absent.pth"]);
    folder.run("plan config.toml --set model.weights=pointer.bin").expect(2, &["Git LFS"]);

    let plan = |flags: &str| {
        let mut command =
            folder.command(&format!("plan config.toml --set model.weights=hf:some/model {flags}"));
        let output =
            command.env("HF_HUB_CACHE", folder.path("cache")).env("HF_HUB_OFFLINE", "1").output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let (status, said) = plan("");
    assert!(status == Some(2) && said.contains("how to prepare their images"), "{said}");
    let stated = "--set data.resize=crop --set data.mean=0.5 --set data.std=0.5";
    let (status, said) = plan(stated);
    assert!(status == Some(0) && said.contains("not checked"), "{said}");
    let (model, commit) = ("cache/models--some--model", "a".repeat(40));
    for part in ["refs".into(), format!("snapshots/{commit}")] {
        std::fs::create_dir_all(folder.path(model).join(part)).unwrap();
    }
    folder.write(&format!("{model}/refs/main"), &commit);
    folder.write(&format!("{model}/snapshots/{commit}/model.safetensors"), "<html>no such model</html>");
    let (status, said) = plan(stated);
    assert!(status == Some(2) && said.contains("web page"), "{said}");
}
