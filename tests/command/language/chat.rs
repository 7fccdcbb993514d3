//! From conversations to a model that answers, through the command.

use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::process::Stdio;

use candle_core::{Device, Tensor};
use serde_json::{Value, json};

use crate::folder::{Folder, MIB};

const TOKENIZER: &str = include_str!("../../pytorch/chat/tokenizer.json");
pub const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {{ '<|im_start|>a\n' if add_generation_prompt }}";
pub const CPU: &str = "--device cpu --json";

/// The files of a tiny model that has no weights yet, and conversations whose answers depend on what came before.
pub fn untrained(model_type: &str) -> Folder {
    let folder = Folder::with_config(
        "model = { kind = 'causal-lm', config = 'config.json' }
         data = { kind = 'chat', train = 'rows.jsonl', batch_size = 4, max_length = 96 }
         optimizer = { kind = 'adamw', lr = 0.01 }
         plan.mode = 'checkpoint'
         train.steps = 0
         checkpoint.dir = 'run'",
    );
    let sizes = json!({
        "model_type": model_type, "vocab_size": 324, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "query_pre_attn_scalar": 16,
    });
    folder.write("config.json", sizes.to_string());
    folder.write("tokenizer.json", TOKENIZER);
    folder.write(
        "tokenizer_config.json",
        json!({ "chat_template": TEMPLATE, "eos_token": "</s>" }).to_string(),
    );
    let rows = json!([
        { "instruction": "x", "output": "one" },
        { "instruction": "y", "output": "two" },
        { "instruction": "y", "output": "again", "history": [["x", "one"]] },
        { "instruction": "y", "output": "told", "system": "S" },
    ]);
    folder.write("rows.jsonl", rows.to_string());
    folder
}

pub fn outputs(report: &Value) -> Vec<&str> {
    report["predictions"].as_array().unwrap().iter().map(|one| one["output"].as_str().unwrap()).collect()
}

/// What `chat` prints, and its notes.
fn converse(folder: &Folder, arguments: &str, lines: &str) -> [String; 2] {
    let mut child =
        folder.command(&format!("chat {arguments} --device=cpu")).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

#[test]
fn a_model_learns_answers_and_gives_them_with_history_and_a_system_prompt() {
    let folder = untrained("llama");
    folder.write("own.jinja", TEMPLATE);
    folder.write("tokenizer_config.json", "{}");
    folder
        .run(&format!("config.toml {CPU} --set train.steps=100 --set model.chat_template=own.jinja"))
        .json();
    std::fs::remove_file(folder.path("own.jinja")).unwrap();

    let run = folder.run(&format!("predict run {CPU} --set data.max_length=96 --budget min --chat x y"));
    assert_eq!(outputs(&run.json()), ["one", "two"]);
    assert_eq!(outputs(&folder.run(&format!("predict run {CPU} --chat --system S y")).json()), ["told"]);
    assert_eq!(
        outputs(&folder.run(&format!("predict run {CPU} --chat --top-p 0.01 --temperature 9 y")).json()),
        ["two"]
    );
    assert!(
        !run.stderr.contains("--chat")
            && folder.run("predict run --length 1 x").stderr.contains("pass --chat")
    );

    let [answers, _] = converse(&folder, "run", "x\n\ny\n/reset\ny\n/system S\ny\n/exit\nx\n");
    assert_eq!(answers, "one\nagain\ntwo\ntold\n");
    let [answers, notes] = converse(&folder, "run --set data.max_length=12", "x\ny\nmuch too long a turn\n");
    assert_eq!(answers, "one\ntwo\n");
    assert!(
        notes.contains("oldest turns are forgotten") && notes.contains("longer than 12 tokens"),
        "{notes}"
    );
}

#[test]
fn init_chat_trains_adapters_on_its_sample_and_resumes_on_another_day() {
    let folder = untrained("qwen3");
    folder.run(&format!("config.toml {CPU}")).json();
    folder.write("chat.toml", folder.run("init chat").stdout);
    folder.write("dated.jinja", format!("{{{{ strftime_now('%B') }}}}{TEMPLATE}"));
    let settings = "--set model.weights=run --set model.chat_template=dated.jinja --set data.max_length=48";
    let train = format!("chat.toml {CPU} {settings} --budget min --resume");
    let run = folder.run(&format!("{train} --set train.steps=1 --set data.date=2025-05-01"));
    let report = run.json();
    assert!(run.peak <= report["budget_bytes"].as_u64().unwrap());
    assert!(folder.path(report["checkpoint"].as_str().unwrap()).join("adapter_config.json").is_file());
    let resumed = folder.run(&format!("{train} --set train.steps=2 --set data.date=2025-05-02")).json();
    assert_eq!(resumed["losses"].as_array().unwrap().len(), 1);
    let preview = folder.run("preview chat.toml --rows 1 --set model.weights=run").stdout;
    assert!(
        preview.ends_with("a\n⟦Ahoy! The capital of Japan is Tokyo. Fair winds!<|im_end|>⟧\n\n"),
        "{preview}"
    );
}

#[test]
fn memory_is_flat_at_ten_times_the_rows() {
    let folder = untrained("llama");
    std::fs::remove_file(folder.path("tokenizer.json")).unwrap();
    let row = json!({ "prompt": "a", "completion": "b", "source": "c".repeat(4000) }).to_string();
    let [few, many] = [200, 2000].map(|count| {
        // One list on one line, which is never held, here or there.
        let mut file = BufWriter::new(std::fs::File::create(folder.path("rows.jsonl")).unwrap());
        (0..count).for_each(|index| write!(file, "{}{row}", if index == 0 { '[' } else { ',' }).unwrap());
        file.write_all(b"]").and_then(|()| file.flush()).unwrap();
        let run = folder.run(&format!("config.toml {CPU} --budget min --overwrite --set train.steps=1"));
        [run.peak, run.json()["budget_bytes"].as_u64().unwrap()]
    });
    assert!(many[0] < few[0] + 3 * MIB && many[0] <= many[1] && many[1] == few[1], "{few:?} {many:?}");
}

#[test]
fn a_template_that_loops_or_grows_is_stopped_inside_the_budget() {
    let folder = untrained("llama");
    let budget =
        folder.run(&format!("plan config.toml {CPU} --budget min")).json()["budget_bytes"].as_u64().unwrap();
    let repeated = |first: &str, step: &str| {
        format!(
            "{{% set n = namespace(x={first}) %}}{{% for i in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}"
        )
    };
    let templates = [
        "{% for i in range(9999) %}{% for j in range(9999) %}{% for k in range(9999) %}{% endfor %}{% endfor %}{% endfor %}".into(),
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(),
        "{{ 'x' * 4000000000 }}".into(),
        repeated("'xx'", "n.x + n.x"),
        repeated("'xx'", "n.x.replace('x', n.x)"),
        repeated("[1]", "[n.x, n.x]") + "{{ n.x }}",
        repeated("[1]", "[n.x, n.x]") + "{{ n.x | tojson }}",
        repeated("[1]", "[n.x, n.x]") + "{{ (n.x ~ '') | length }}",
    ];
    for template in templates {
        folder.write("chat_template.jinja", format!("{template}{TEMPLATE}"));
        let run = folder.run(&format!("config.toml {CPU} --budget {budget}"));
        assert!(run.status == 2 && run.stderr.contains("the chat template"), "{template}: {run:?}");
        assert!(run.peak <= budget, "{template}: {} of {budget}", run.peak);
    }
}

fn tensors(folder: &Folder, file: &str) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(folder.path(file), &Device::Cpu).unwrap()
}

/// A folder `base` whose markers have the rows of a token that is never used, and a config that tunes it.
fn with_untrained_markers(is_tied: bool) -> Folder {
    let folder = untrained("llama");
    let mut sizes: Value =
        serde_json::from_slice(&std::fs::read(folder.path("config.json")).unwrap()).unwrap();
    sizes["tie_word_embeddings"] = is_tied.into();
    sizes["initializer_range"] = 0.2.into();
    folder.write("config.json", sizes.to_string());
    folder.run(&format!("config.toml {CPU}")).json();
    folder.run(&format!("export run base {CPU}")).json();
    let mut weights = tensors(&folder, "base/model.safetensors");
    let rows =
        Tensor::from_iter((0..324_u32).map(|id| if (2..9).contains(&id) { 2 } else { id }), &Device::Cpu);
    for table in weights.values_mut().filter(|weight| weight.dims()[0] == 324) {
        *table = table.index_select(rows.as_ref().unwrap(), 0).unwrap();
    }
    candle_core::safetensors::save(&weights, folder.path("base/model.safetensors")).unwrap();
    folder.write(
        "tune.toml",
        "model = { kind = 'causal-lm', weights = 'base' }
         data = { kind = 'chat', train = 'rows.jsonl', batch_size = 4, max_length = 96 }
         plan.mode = 'checkpoint'",
    );
    folder
}

#[test]
fn lora_gives_an_untrained_marker_the_gradient_of_full_training_and_leaves_other_rows() {
    for is_tied in [false, true] {
        let folder = with_untrained_markers(is_tied);
        let step = "--set optimizer.kind=sgd --set optimizer.lr=1 --set train.steps=1";
        for (name, flags) in [("full", ""), ("lora", "--set lora.rank=2 --budget min")] {
            folder.run(&format!("tune.toml {CPU} {step} --set checkpoint.dir={name} {flags}")).json();
            folder.run(&format!("export {name} {name}-out {CPU}")).json();
        }
        let [base, full, lora] = ["base", "full-out", "lora-out"]
            .map(|name| tensors(&folder, &format!("{name}/model.safetensors")));
        assert_eq!(lora.len(), base.len());
        for name in base.keys().filter(|name| base[*name].dims()[0] == 324) {
            let [base, full, lora] = [&base, &full, &lora].map(|all| all[name].to_vec2::<f32>().unwrap());
            // `<|im_start|>` and `<|im_end|>`.
            let changed: Vec<usize> = (0..324).filter(|&id| lora[id] != base[id]).collect();
            assert_eq!(changed, [4, 7], "{name}");
            for id in changed {
                assert!(lora[id].iter().zip(&full[id]).all(|(a, b)| (a - b).abs() < 1e-5), "{name} {id}");
            }
        }
    }
}

#[test]
fn lora_learns_to_stop_at_an_untrained_marker_and_resumes() {
    let folder = with_untrained_markers(false);
    let train = format!(
        "tune.toml {CPU} --set optimizer.kind=adamw --set optimizer.lr=0.01 --set lora.rank=8 --set checkpoint.dir=lora"
    );
    folder.run(&format!("{train} --set train.steps=100")).json();
    let report = folder.run(&format!("{train} --set train.steps=150 --resume")).json();
    let config = folder.path(report["checkpoint"].as_str().unwrap()).join("adapter_config.json");
    let config: Value = serde_json::from_slice(&std::fs::read(config).unwrap()).unwrap();
    assert_eq!(config["trainable_token_indices"], json!({ "lm_head": [4, 7], "model.embed_tokens": [4, 7] }));
    assert_eq!(
        outputs(&folder.run(&format!("predict lora {CPU} --budget min --chat x y")).json()),
        ["one", "two"]
    );

    // Rows that differ are taken to be trained, and the adapter is then plain LoRA.
    let report =
        folder.run(&format!("{train} --set train.steps=1 --set model.weights=run --overwrite")).json();
    let saved =
        tensors(&folder, &format!("{}/adapter_model.safetensors", report["checkpoint"].as_str().unwrap()));
    assert!(saved.keys().all(|name| name.contains(".lora_")));
}

#[test]
fn a_tied_output_layer_is_refused_as_a_target_and_the_embedding_is_not_offered() {
    let run = with_untrained_markers(true).run(&format!("tune.toml {CPU} --set lora.targets=lm_head"));
    assert!(run.status == 2 && run.stderr.contains("since it is tied to `model.embed_tokens`"), "{run:?}");
    assert!(run.stderr.trim_end().ends_with("up_proj, down_proj"), "{run:?}");
}

#[test]
fn a_key_that_is_ignored_costs_a_few_times_its_size() {
    let folder = untrained("llama");
    let [small, large] = [0, 4 << 20].map(|length| {
        folder.write(
            "rows.jsonl",
            json!({ "prompt": "a", "completion": "b", "image": "c".repeat(length) }).to_string(),
        );
        folder.run(&format!("plan config.toml {CPU}")).json()["minimum_budget_bytes"].as_u64().unwrap()
    });
    assert!(large <= small + 32 * MIB, "{small} {large}");
}
