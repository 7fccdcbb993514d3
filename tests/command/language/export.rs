//! `export`, read back by Candle's own readers.

use std::collections::HashMap;
use std::path::Path;

use candle_core::quantized::{GgmlDType, gguf_file};
use candle_core::{DType, Device, Result, Tensor};
use serde_json::{Value, json};

use super::chat::{CPU, TEMPLATE, outputs, untrained};
use crate::folder::Folder;

const QUERIES: &str = "model.layers.0.self_attn.q_proj";

fn load(folder: &Folder, name: &str) -> Result<HashMap<String, Tensor>> {
    candle_core::safetensors::load(folder.path(name), &Device::Cpu)
}

fn distance(a: &Tensor, b: &Tensor) -> Result<f32> {
    (a.to_dtype(DType::F32)? - b)?.abs()?.flatten_all()?.max(0)?.to_scalar()
}

fn read_json(folder: &Folder, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(folder.path(name)).unwrap()).unwrap()
}

fn edit_json(folder: &Folder, name: &str, edit: impl FnOnce(&mut Value)) {
    let mut json = read_json(folder, name);
    edit(&mut json);
    folder.write(name, json.to_string());
}

/// How many hidden entries a folder has.
fn drafts(folder: &Path) -> usize {
    folder
        .read_dir()
        .unwrap()
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with('.'))
        .count()
}

/// Exports `source` as GGUF, and gives its keys under `tokenizer.ggml.` that are numbers or flags; or the refusal.
fn gguf_keys(folder: &Folder, source: &str) -> std::result::Result<Value, String> {
    let run = folder.run(&format!("export {source} keys.gguf --overwrite"));
    if run.status != 0 {
        assert_eq!(run.status, 2, "{run:?}");
        return Err(run.stderr);
    }
    let gguf = gguf_file::Content::read(&mut std::fs::File::open(folder.path("keys.gguf")).unwrap()).unwrap();
    let keys = gguf.metadata.iter().filter_map(|(key, value)| {
        let value = value.to_u32().map(Value::from).or(value.to_bool().map(Value::from)).ok()?;
        Some((key.strip_prefix("tokenizer.ggml.")?, value))
    });
    Ok(keys.collect())
}

/// `base` is a model, and `tuned` a run of LoRA on it.
fn tuned(model_type: &str) -> Folder {
    let folder = untrained(model_type);
    folder.run(&format!("config.toml {CPU}")).json();
    folder.run("export run base --json").json();
    let lora = "--set model.config= --set model.weights=base --set lora.rank=2 --set lora.alpha=6";
    folder.run(&format!("config.toml {CPU} {lora} --set train.steps=4 --set checkpoint.dir=tuned")).json();
    folder
}

#[test]
fn a_folder_holds_the_merged_weights_and_answers_as_the_run_does() -> Result<()> {
    let folder = tuned("llama");
    let adapter = load(&folder, "tuned/step-00000004/adapter_model.safetensors")?;
    let [down, up] =
        ["A", "B"].map(|half| &adapter[&format!("base_model.model.{QUERIES}.lora_{half}.weight")]);
    let name = format!("{QUERIES}.weight");
    let base = load(&folder, "base/model.safetensors")?;
    let expected = (&base[&name] + (up.matmul(down)? * 3.0)?)?;
    assert!(distance(&base[&name], &expected)? > 0.01);

    for (dtype, written, tolerance) in
        [(DType::BF16, "bfloat16", 1e-3), (DType::F16, "float16", 2e-4), (DType::F32, "float32", 1e-6)]
    {
        let run = folder.run(&format!("export tuned out --json --overwrite --dtype {}", dtype.as_str()));
        assert!(run.peak <= run.json()["budget_bytes"].as_u64().unwrap());
        let merged = load(&folder, "out/model.safetensors")?;
        assert!(merged.len() == base.len() && merged.values().all(|tensor| tensor.dtype() == dtype));
        assert!(distance(&merged[&name], &expected)? < tolerance, "{written}");
        assert!(
            std::fs::read_to_string(folder.path("out/config.json"))?
                .contains(&format!(r#""dtype": "{written}""#))
        );
    }
    let [run, export] = ["tuned", "out"]
        .map(|source| folder.run(&format!("predict {source} {CPU} --length 6 --chat x")).json());
    assert_eq!(outputs(&run), outputs(&export));
    Ok(())
}

#[test]
fn nothing_is_replaced_unasked_and_a_failure_leaves_nothing() {
    let folder = tuned("llama");
    let refuses = |arguments: &str, cause: &str| {
        let run = folder.run(&format!("export {arguments}"));
        assert!(run.status == 2 && run.stderr.contains(cause), "{arguments}: {run:?}");
    };
    folder.write("old.gguf", "old");
    refuses("tuned old.gguf", "pass --overwrite");
    refuses("tuned base --overwrite", "the export is made from what is here");
    refuses("tuned run --overwrite", "no part of an export");
    refuses("base out --set lora.weights=tuned", "own adapter");
    refuses("tuned out --dtype q8_0", "only GGUF has q8_0");
    for name in ["out.onnx", "out.SafeTensors", "out.tar.gz"] {
        refuses(&format!("tuned {name}"), "export writes no .");
    }
    folder.run("export tuned tuned-0.5B.v2 --json").json();
    let tokenizer = std::fs::read_to_string(folder.path("base/tokenizer.json")).unwrap();
    folder.write(
        "base/tokenizer.json",
        tokenizer.replacen(r#""add_prefix_space":false"#, r#""add_prefix_space":true"#, 1),
    );
    refuses("base old.gguf --overwrite", "this tokenizer cannot be written as GGUF");
    refuses("base new/er/model.gguf", "this tokenizer cannot be written as GGUF");
    assert!(!folder.path("new").exists());
    assert_eq!(std::fs::read(folder.path("old.gguf")).unwrap(), b"old");
    assert_eq!(drafts(&folder.path("")), 0);
}

#[test]
fn gguf_has_llama_cpps_names_and_layout_with_the_tokenizer_and_template() -> Result<()> {
    for (model_type, architecture) in [("llama", "llama"), ("gemma3_text", "gemma3")] {
        let folder = tuned(model_type);
        folder.run("export tuned merged --json").json();
        folder.run("export tuned model.gguf --dtype Q8_0 --json").json();
        let merged = load(&folder, "merged/model.safetensors")?;
        let mut file = std::fs::File::open(folder.path("model.gguf"))?;
        let gguf = gguf_file::Content::read(&mut file)?;
        let mut read = |name: &str| gguf.tensor(&mut file, name, &Device::Cpu)?.dequantize(&Device::Cpu);

        let mut queries = merged[&format!("{QUERIES}.weight")].clone();
        let mut norm = merged["model.norm.weight"].clone();
        match architecture {
            "llama" => queries = queries.reshape((2, 2, 8, 32))?.transpose(1, 2)?.reshape((32, 32))?,
            _ => norm = (norm + 1.0)?,
        }
        assert!(distance(&read("blk.0.attn_q.weight")?, &queries)? < 1e-3);
        assert_eq!(distance(&read("output_norm.weight")?, &norm)?, 0.0);
        assert!(
            distance(&read("blk.0.ffn_down.weight")?, &merged["model.layers.0.mlp.down_proj.weight"])? < 1e-4
        );
        let types =
            ["attn_q", "ffn_down"].map(|name| gguf.tensor_infos[&format!("blk.0.{name}.weight")].ggml_dtype);
        assert_eq!((types, gguf.tensor_infos.len()), ([GgmlDType::Q8_0, GgmlDType::F16], merged.len()));

        let key = |name: &str| &gguf.metadata[name];
        assert_eq!(key("general.architecture").to_string()?, architecture);
        assert_eq!(key("tokenizer.ggml.pre").to_string()?, "gpt-2");
        assert_eq!(key("tokenizer.chat_template").to_string()?, TEMPLATE);
        let tokens = key("tokenizer.ggml.tokens").to_vec()?;
        let token = |role: &str| {
            tokens[key(&format!("tokenizer.ggml.{role}_token_id")).to_u32()? as usize].to_string()
        };
        // Gemma's tokenizer class adds tokens of its own.
        let last = if architecture == "llama" { "[PAD323]" } else { "<mask>" };
        assert_eq!([token("eos")?, token("eot")?, tokens[323].to_string()?], ["</s>", "<|im_end|>", last]);
    }
    Ok(())
}

#[test]
fn an_export_has_the_loss_of_a_run_that_was_quantised() -> Result<()> {
    let folder = untrained("llama");
    edit_json(&folder, "config.json", |sizes| sizes["intermediate_size"] = 128.into());
    folder.run(&format!("config.toml {CPU}")).json();
    folder.run("export run base --json").json();
    let train =
        |settings: &str| folder.run(&format!("config.toml {CPU} --set model.config= {settings}")).json();
    let tunings =
        ["nf4 --set lora.rank=2", "int8 --set lora.rank=2", "nf4 --set model.freeze=model.layers.0.mlp"];
    for (number, tuning) in tunings.iter().enumerate() {
        let run = format!(
            "--set model.weights=base --set checkpoint.dir=tuned{number} --set model.quantize={tuning}"
        );
        train(&format!("{run} --set train.steps=2"));
        let export = folder.run(&format!("export tuned{number} out --overwrite --json"));
        assert!(export.peak <= export.json()["budget_bytes"].as_u64().unwrap());
        folder.run(&format!("export tuned{number} out.gguf --overwrite --dtype f32 --json")).json();

        // Every batch holds all the rows, and a step's loss is from before its update.
        let own = train(&format!("{run} --set train.steps=3 --resume"));
        let exported = train("--set model.weights=out --set train.steps=1 --set checkpoint.save=false");
        let [own, exported] = [own, exported].map(|report| report["losses"][0].as_f64().unwrap());
        assert!((own - exported).abs() < 2e-6, "{tuning}: {own} and {exported}");

        let mut file = std::fs::File::open(folder.path("out.gguf"))?;
        let in_gguf =
            gguf_file::Content::read(&mut file)?.tensor(&mut file, "blk.0.ffn_up.weight", &Device::Cpu)?;
        let in_folder = &load(&folder, "out/model.safetensors")?["model.layers.0.mlp.up_proj.weight"];
        assert_eq!(distance(&in_gguf.dequantize(&Device::Cpu)?, in_folder)?, 0.0);
    }
    Ok(())
}

#[test]
fn checkpoints_and_exports_tell_transformers_to_stop_where_predict_does() {
    let folder = untrained("llama");
    edit_json(&folder, "config.json", |sizes| sizes["eos_token_id"] = 8.into());
    folder.write("generation_config.json", r#"{"eos_token_id": 1, "top_k": 5}"#);
    folder.run(&format!("config.toml {CPU}")).json();
    folder.run("export run base --json").json();
    for name in ["run/step-00000000", "base"] {
        let saved = read_json(&folder, &format!("{name}/generation_config.json"));
        assert_eq!(saved, json!({ "eos_token_id": [1, 8, 7], "top_k": 5 }));
    }
    std::fs::remove_file(folder.path("base/generation_config.json")).unwrap();
    folder.run("export base out --json").json();
    assert_eq!(read_json(&folder, "out/generation_config.json"), json!({ "eos_token_id": [8, 7, 1] }));

    folder.write("base/generation_config.json", r#"{"eos_token_id": [1, "#);
    let damaged = folder.run("export base other");
    assert!(damaged.status == 2 && damaged.stderr.contains("generation_config.json"), "{damaged:?}");
}

#[test]
fn a_marker_of_ordinary_text_is_a_stop_string_and_has_no_place_in_gguf() {
    let folder = untrained("llama");
    folder.write("chat_template.jinja", TEMPLATE.replace("<|im_end|>", " OVER"));
    folder.run(&format!("config.toml {CPU}")).json();
    folder.run("export run out --json").json();
    assert_eq!(read_json(&folder, "out/generation_config.json")["stop_strings"], json!([" OVER"]));
    for source in ["run", "out"] {
        assert!(gguf_keys(&folder, source).unwrap_err().contains("OVER"));
    }
}

#[test]
fn gguf_ends_a_text_at_every_end_id_or_is_refused() {
    let folder = untrained("llama");
    folder.run(&format!("config.toml {CPU}")).json();
    folder.run("export run base --json").json();
    let roles = |ends: Value| {
        folder.write("base/generation_config.json", json!({ "eos_token_id": ends }).to_string());
        gguf_keys(&folder, "base")
            .map(|keys| json!([keys["eos_token_id"], keys["eot_token_id"], keys["eom_token_id"]]))
    };
    assert_eq!(roles(json!([1, 2])), Ok(json!([1, 7, 2])));
    // llama.cpp knows 6 and 7 by their names.
    assert_eq!(roles(json!([6, 2, 3])), Ok(json!([1, 2, 3])));
    assert!(roles(json!([2, 3, 4])).unwrap_err().contains("more than the three"));
    folder.write("base/tokenizer_config.json", "{}");
    assert!(roles(Value::Null).unwrap_err().contains("names its end"));
}

#[test]
fn gguf_adds_a_space_and_a_start_token_only_where_the_model_reads_them() {
    let folder = untrained("llama");
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "▁", "a", "▁a"].map(String::from);
    let added = pieces[..4].iter().enumerate().map(|(id, content)| {
        json!({
            "id": id, "content": content, "special": true,
            "normalized": false, "lstrip": false, "rstrip": false, "single_word": false,
        })
    });
    let single = json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let tokenizer = json!({
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false },
        "post_processor": {
            "type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } },
        },
        "model": {
            "type": "BPE", "byte_fallback": true, "merges": [["▁", "a"]],
            "vocab": pieces.iter().cloned().chain(bytes).zip(0..).collect::<Value>(),
        },
    });
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.run(&format!("config.toml {CPU}")).json();
    let keys = gguf_keys(&folder, "run").unwrap();
    assert_eq!([&keys["add_space_prefix"], &keys["add_bos_token"]], [false, false]);

    folder.run("export run base --json").json();
    let adds_space = |template: &str, change: &dyn Fn(&mut Value)| {
        folder.write("base/chat_template.jinja", template);
        folder.write("base/tokenizer.json", tokenizer.to_string());
        edit_json(&folder, "base/tokenizer.json", change);
        gguf_keys(&folder, "base").map(|keys| keys["add_space_prefix"].clone())
    };
    assert_eq!(adds_space("", &|_| {}), Ok(true.into()));
    assert_eq!(
        adds_space(TEMPLATE, &|it| it["pre_tokenizer"]["prepend_scheme"] = "always".into()),
        Ok(true.into())
    );
    assert!(adds_space(&format!("Chat{TEMPLATE}"), &|_| {}).unwrap_err().contains("only some of the places"));

    let refusal = |change: &dyn Fn(&mut Value)| adds_space(TEMPLATE, change).unwrap_err();
    assert!(refusal(&|it| it["normalizer"] = json!({ "type": "Lowercase" })).contains("not known to split"));
    assert!(
        refusal(&|it| it["pre_tokenizer"] = json!({ "type": "Whitespace" })).contains("not known to split")
    );
    assert!(refusal(&|it| it["added_tokens"][3]["rstrip"] = true.into()).contains("`<|im_end|>`"));
    assert!(refusal(&|it| it["model"]["ignore_merges"] = true.into()).contains("ignore_merges"));
}

#[cfg(unix)]
#[test]
fn a_stopped_export_leaves_nothing_and_blocks_nothing() {
    let folder = untrained("llama");
    edit_json(&folder, "config.json", |sizes| sizes["vocab_size"] = 100_000.into());
    folder.run(&format!("config.toml {CPU}")).json();
    let signal = |child: &std::process::Child, signal| {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(child.id() as libc::pid_t, signal) }, 0);
    };
    // Starts an export to `out`, and pauses it once its draft has appeared in `within`.
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(300);
    let paused = |within: &Path| {
        let mut command = folder.command("export run out --overwrite");
        let mut child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
        let is_writing = |entry: std::fs::DirEntry| {
            entry.file_name().to_string_lossy().starts_with('.')
                && entry.path().join("model.safetensors").exists()
        };
        loop {
            signal(&child, libc::SIGSTOP);
            if within.read_dir().unwrap().flatten().any(is_writing) {
                return child;
            }
            signal(&child, libc::SIGCONT);
            if let Some(status) = child.try_wait().unwrap() {
                // A busy machine let it finish unseen.
                assert!(status.success() && std::time::Instant::now() < deadline);
                if within != folder.path("out") {
                    std::fs::remove_dir_all(folder.path("out")).unwrap();
                }
                child = command.spawn().unwrap();
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    };
    let stop = |mut child: std::process::Child, how| {
        signal(&child, how);
        signal(&child, libc::SIGCONT);
        child.wait().unwrap().code()
    };

    let [top, out] = ["", "out"].map(|name| folder.path(name));
    assert_eq!(stop(paused(&top), libc::SIGINT), Some(130));
    assert!(drafts(&top) == 0 && !out.exists());
    let first = paused(&top);
    let second = folder.run("export run out");
    stop(first, libc::SIGKILL);
    assert!(second.stderr.contains("another export"), "{second:?}");
    folder.run("export run out --json").json();
    assert_eq!(drafts(&top), 0);

    assert_eq!(stop(paused(&out), libc::SIGTERM), Some(130));
    assert_eq!(drafts(&out), 0);
    stop(paused(&out), libc::SIGKILL);
    assert_eq!(read_json(&folder, "out/config.json")["vocab_size"], 100_000);
    assert_eq!(
        load(&folder, "out/model.safetensors").unwrap()["model.embed_tokens.weight"].dims(),
        [100_000, 32]
    );
    folder.run("export run out --overwrite --json").json();
    assert_eq!(drafts(&out), 0);
}
