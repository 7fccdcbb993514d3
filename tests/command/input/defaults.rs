//! What a short config gets, and what a config is refused for.

use serde_json::{Value, json};

use crate::folder::Folder;

const DECODER: &str = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 16, "intermediate_size": 16,
    "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 600}"#;

/// A text's class is its first word.
fn table(rows: usize) -> String {
    let row = |row: usize| format!("{0} {1},{0}\n", ["cat", "dog"][row % 2], ["up", "in", "at"][row % 3]);
    format!("text,label\n{}", (0..rows).map(row).collect::<String>())
}

fn job(folder: &Folder, flags: &str) -> Value {
    folder.run(&format!("plan config.toml --json {flags}")).json()["job"].take()
}

fn refusal(folder: &Folder, arguments: &str) -> String {
    let outcome = folder.run(arguments);
    assert_eq!(outcome.status, 2, "{arguments}: {}", outcome.stderr);
    outcome.stderr
}

#[test]
fn weights_and_data_alone_make_a_run_that_learns() {
    let folder = Folder::with_config("model.config = 'sample:tiny-bert'\ndata.train = 'rows.csv'");
    folder.write("rows.csv", table(100));
    folder.run("config.toml --json --set train.steps=0 --set checkpoint.dir=base").json();
    folder.write(
        "config.toml",
        "model.weights = 'base'\ndata = { train = 'rows.csv', validation = 'rows.csv' }",
    );

    let outcome = folder.run("config.toml --json");
    let result = outcome.json();
    assert_eq!(result["validation"]["accuracy"], 1.0);
    let job = &result["job"];
    assert_eq!([&job["model"], &job["data"], &job["optimizer"]], ["bert", "labelled", "adamw"]);
    assert_eq!([&job["rows"], &job["batch_size"], &job["steps"], &job["warmup_steps"]], [100, 8, 156, 15]);
    assert!(outcome.stderr.contains("156 steps, 12* epochs, batches of 8*"), "{}", outcome.stderr);
}

#[test]
fn the_batch_the_length_and_the_rate_follow_the_job() {
    let folder = Folder::with_config("model.config = 'sample:tiny-bert'\ndata.train = 'rows.csv'");
    folder.write("rows.csv", table(1000));
    let fresh = job(&folder, "");
    folder.run("config.toml --json --set train.steps=0 --set checkpoint.dir=base").json();
    let whole = job(&folder, "--set model.weights=base");
    let adapted = job(&folder, "--set model.weights=base --set lora.rank=2");
    let head = job(&folder, "--set model.weights=base --set model.freeze=bert.");
    assert_eq!([&fresh["epochs"], &whole["epochs"], &whole["batch_size"]], [30.0, 5.0, 32.0]);
    let rate = |job: &Value| job["lr"].as_f64().unwrap();
    assert!(rate(&whole) < rate(&fresh) && rate(&whole) < rate(&adapted) && rate(&whole) < rate(&head));
    assert_eq!(whole["trained_parameters"], whole["parameters"]);
    assert!(adapted["trained_parameters"].as_u64().unwrap() * 5 < adapted["parameters"].as_u64().unwrap());
}

#[test]
fn an_optimizer_with_its_rate_gets_no_schedule_and_no_clipping() {
    let folder = Folder::with_config("model.config = 'sample:tiny-bert'\ndata.train = 'sample:syllables'");
    let update = |flags| {
        let job = job(&folder, flags);
        json!([job["optimizer"], job["schedule"], job["warmup_steps"], job["clip_norm"]])
    };
    assert_eq!(
        update("--set optimizer.kind=adam --set optimizer.lr=0.1"),
        json!(["adam", "constant", 0, null])
    );
    assert_eq!(
        update("--set optimizer.momentum=0.9 --set optimizer.lr=0.1"),
        json!(["sgd", "constant", 0, null])
    );
    assert_eq!(update("--set optimizer.lr=0.1 --set train.steps=50"), json!(["adamw", "linear", 5, 1.0]));
}

#[test]
fn a_run_resumes_with_the_values_that_it_was_saved_with() {
    let folder = Folder::with_config(
        "model.config = 'sample:tiny-bert'\ndata.train = 'rows.csv'\ncheckpoint.dir = 'run'",
    );
    folder.write("rows.csv", table(20));
    let first =
        "--set optimizer.kind=sgd --set optimizer.lr=0.25 --set data.batch_size=3 --set data.max_length=9";
    let unbroken = folder.run(&format!("config.toml --json {first} --set train.steps=4")).json();
    folder.run(&format!("config.toml --json --overwrite {first} --set train.steps=2")).json();
    let resumed = folder.run("config.toml --json --resume --set train.steps=4").json();
    assert_eq!(resumed["losses"].as_array().unwrap()[..], unbroken["losses"].as_array().unwrap()[2..]);
}

#[test]
fn a_resnet_is_told_by_its_tensors() {
    for kind in ["resnet18", "resnet34", "resnet50"] {
        let folder = Folder::with_config("data = { kind = 'synthetic', batch_size = 2, image_size = 8 }");
        let saved =
            folder.run(&format!("config.toml --json --set train.steps=0 --set model.kind={kind}")).json();
        let weights = folder.path(saved["checkpoint"].as_str().unwrap()).join("model.safetensors");
        std::fs::rename(weights, folder.path("start.safetensors")).unwrap();
        assert_eq!(job(&folder, "--set model.weights=start.safetensors")["model"], kind);
    }
}

#[test]
fn rows_are_as_long_as_the_data_and_the_context_allow() {
    let folder = Folder::with_config("model.config = 'config.json'\ndata.train = 'text'\ntrain.steps = 0");
    folder.write("config.json", DECODER);
    folder.write("text", "a".repeat(2001));
    let text = job(&folder, "");
    assert_eq!([&text["max_length"], &text["tokens"], &text["rows"]], [512, 2000, 4]);

    assert!(refusal(&folder, "config.toml --set data.max_length=601").contains("only 600 positions"));
    let longer = folder.run("config.toml --json --set data.max_length=700 --set model.context=700").json();
    let saved =
        std::fs::read(folder.path(longer["checkpoint"].as_str().unwrap()).join("config.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&saved).unwrap()["max_position_embeddings"], 700);

    folder.write("config.json", DECODER.replace("600", "40"));
    assert_eq!(job(&folder, "")["max_length"], 40);

    folder.write("config.toml", "model = { kind = 'seq2seq', embedding = 2, hidden = 2, attention = 2 }");
    folder.write("pairs.tsv", format!("a b\tc\n{}\td\n", "e ".repeat(70).trim()));
    let pairs = job(&folder, "--set data.train=pairs.tsv");
    assert_eq!([&pairs["max_length"], &pairs["tokens"]], [70, 74]);
}

#[test]
fn conversations_are_told_from_text() {
    let folder = Folder::with_config("model = { config = 'config.json', chat_template = 'template' }");
    folder.write("template", "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}");
    folder.write("config.json", DECODER);
    folder.write("alpaca.jsonl", r#"{"instruction": "a", "output": "b", "text": "a b"}"#);
    folder.write("documents.jsonl", r#"{"text": "its \"messages\": are none"}"#);
    for (file, kind) in [("alpaca.jsonl", "chat"), ("documents.jsonl", "text"), ("sample:cmudict", "text")] {
        assert_eq!(job(&folder, &format!("--set data.train={file}"))["data"], kind);
    }
}

#[test]
fn a_key_with_no_effect_is_refused_unless_an_override_made_it_so() {
    let folder = Folder::with_config(
        "model.config = 'sample:tiny-llama'\ndata.train = 'sample:cmudict'\noptimizer.momentum = 0.9",
    );
    let idle = "model.dropout=0.3 model.layers=1 model.classes=2 data.image_size=8 data.augment=true data.tokens=words \
                data.loss_on=all data.bucket=true optimizer.betas=0.5,0.5 optimizer.eps=0.1 optimizer.no_decay=norm";
    for setting in idle.split_whitespace() {
        let key = setting.split('=').next().unwrap();
        assert!(
            refusal(&folder, &format!("plan config.toml --set {setting}"))
                .contains(&format!("{key} has no effect"))
        );
    }
    assert_eq!(job(&folder, "--set optimizer.kind=adamw --set model.dropout=0")["optimizer"], "adamw");
}

#[test]
fn a_starting_adapter_keeps_its_rank_and_another_is_refused() {
    let folder = Folder::with_config(
        "model.config = 'sample:tiny-llama'\ndata.train = 'sample:cmudict'\ntrain.steps = 0",
    );
    let quick = "config.toml --json --set data.max_length=8 --set data.validation_fraction=0";
    let first = folder.run(&format!("{quick} --set lora.rank=2 --set checkpoint.dir=adapter")).json();
    let second = folder.run(&format!("{quick} --set lora.weights=adapter"));
    assert_eq!(second.json()["job"]["trained_parameters"], first["job"]["trained_parameters"]);
    assert!(!second.stderr.contains("note:"), "{}", second.stderr);
    assert!(
        refusal(&folder, &format!("{quick} --set lora.weights=adapter --set lora.rank=8"))
            .contains("lora.rank has no effect")
    );
}

#[test]
fn another_trainers_key_gets_a_pointer_to_ours() {
    let folder = Folder::with_config("");
    for (theirs, ours) in [
        ("lora.r = 8", "`lora.rank`"),
        ("max_seq_length = 8", "`data.max_length`"),
        ("optimizer.warmup_ratio = 0.1", "`optimizer.warmup_steps`"),
        ("[training]\ngradient_accumulation_steps = 4", "`data.batch_size`"),
    ] {
        folder.write("config.toml", theirs);
        assert!(refusal(&folder, "config.toml").contains(ours), "{theirs}");
    }
}
