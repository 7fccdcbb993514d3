//! LoRA against PEFT, whose adapters and figures `adapters.py` recorded.

use serde_json::{Value, json};

use super::encoders::{images, texts};
use super::*;

const TRAIN: &str =
    "config.toml --json --device cpu --mode baseline --set train.steps=1 --set lora.weights=adapter";

impl AdapterCase {
    /// The checkpoint has PEFT's update under PEFT's names, and a config that chooses those layers and no others.
    fn check_step(&self, folder: &Folder, before: &HashMap<String, Tensor>) {
        let report = folder.run(TRAIN).json();
        let saved = folder.path(report["checkpoint"].as_str().unwrap());
        let after = load(saved.join("adapter_model.safetensors"));
        self.adapter.check(&[report["losses"][0].as_f64().unwrap()], before, &after, 1e-4);
        let evaluated = folder
            .run(&format!("eval {} --json --device cpu", report["checkpoint"].as_str().unwrap()))
            .json();
        assert!(
            (evaluated["loss"].as_f64().unwrap() / self.adapter.validation - 1.0).abs() < 1e-3,
            "{evaluated}"
        );

        let config: Value =
            serde_json::from_slice(&std::fs::read(saved.join("adapter_config.json")).unwrap()).unwrap();
        for key in ["peft_type", "task_type", "r", "lora_alpha", "use_rslora"] {
            assert_eq!(config[key], self.adapter_config[key], "{key}");
        }
        let targets: Vec<String> = serde_json::from_value(config["target_modules"].clone()).unwrap();
        let is_chosen = |layer: &str| targets.iter().any(|target| layer.ends_with(&format!(".{target}")));
        let adapted: Vec<&str> =
            after.keys().filter_map(|name| name.strip_suffix(".lora_A.weight")).collect();
        assert!(adapted.iter().all(|layer| is_chosen(layer)), "{targets:?}");
        for layer in self.merged.changes.keys().filter_map(|name| name.strip_suffix(".weight")) {
            let layer = format!("base_model.model.{layer}");
            assert!(!is_chosen(&layer) || adapted.contains(&layer.as_str()), "{layer}");
        }
    }
}

fn llama_folder() -> Folder {
    let folder = Folder::with_config(
        "model = { kind = 'causal-lm', weights = '.' }
         data = { kind = 'tensors', train = 'examples', validation = 'examples', batch_size = 3 }
         optimizer = { kind = 'sgd', lr = 1.0 }",
    );
    let examples: HashMap<&str, Tensor> = ["inputs", "targets"].into_iter().zip(llama_batch()).collect();
    candle_core::safetensors::save(&examples, folder.path("examples")).unwrap();
    folder
}

#[test]
fn from_its_adapter_a_llama_takes_pefts_step() {
    for name in LLAMA_ADAPTERS {
        let case = AdapterCase::named(name);
        let folder = llama_folder();
        let [_, adapter] = case.start(folder.root());
        case.check_step(&folder, &adapter);
    }
}

#[test]
fn from_its_adapter_a_classifier_takes_pefts_step_with_its_head() {
    for (name, (folder, _)) in [("bert", texts()), ("distilbert", texts()), ("vit", images())] {
        let case = AdapterCase::named(name);
        let [_, adapter] = case.start(folder.root());
        case.check_step(&folder, &adapter);
    }
}

/// PEFT cannot load an adapter that lacks any of them.
#[test]
fn a_new_adapter_saves_the_tensors_that_peft_would() {
    let cases = [
        ("bert", texts(), "lora.targets=query,dense"),
        ("distilbert", texts(), "lora.targets=v_lin,lin2"),
        ("vit", images(), "lora.rank=2"),
        ("vit", images(), "lora.targets=q_proj,key,v_proj,o_proj,fc1,fc2"),
    ];
    for (name, (folder, _), setting) in cases {
        let [_, expected] = AdapterCase::named(name).start(folder.root());
        let report = folder.run(&format!("config.toml --json --device cpu --set {setting}")).json();
        let saved =
            load(folder.path(report["checkpoint"].as_str().unwrap()).join("adapter_model.safetensors"));
        let [saved, expected] =
            [saved, expected].map(|all| all.into_keys().collect::<std::collections::BTreeSet<_>>());
        assert_eq!(saved, expected);
    }
}

#[test]
fn what_plain_lora_does_not_do_is_refused_by_name() {
    let case = AdapterCase::named("all linear");
    let folder = llama_folder();
    let [_, mut adapter] = case.start(folder.root());
    let refuses = |expected: &str| {
        let refusal = folder.run(TRAIN);
        assert!(refusal.status == 2 && refusal.stderr.contains(expected), "{refusal:?}");
    };
    let variants = [
        ("use_dora", json!(true), "DoRA"),
        ("peft_type", json!("IA3"), "IA3"),
        ("bias", json!("all"), "`bias`"),
        ("lora_bias", json!(true), "`lora_bias`"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("rank_pattern", json!({ "q_proj": 4 }), "`rank_pattern`"),
        ("layer_replication", json!([[0, 2], [1, 2]]), "`layer_replication`"),
    ];
    for (key, value, expected) in variants {
        let mut config = case.adapter_config.clone();
        config[key] = value;
        folder.write("adapter/adapter_config.json", config.to_string());
        refuses(expected);
    }
    folder.write("adapter/adapter_config.json", case.adapter_config.to_string());
    adapter.insert(
        "base_model.model.model.embed_tokens.lora_embedding_A".into(),
        tensor("a", &[2, 23], |x| x as f32),
    );
    candle_core::safetensors::save(&adapter, folder.path(ADAPTER)).unwrap();
    refuses("lora_embedding_A");
}
