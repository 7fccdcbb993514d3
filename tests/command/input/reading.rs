//! Prompts, tokenizers and names are read as they were meant, or refused.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

use super::{CHAR_RNN, language_model, translator};
use crate::folder::Folder;

/// It starts each text with `<s>`.
fn tokenizer() -> Value {
    let start = json!({
        "id": 0, "content": "<s>", "single_word": false, "lstrip": false, "rstrip": false,
        "normalized": false, "special": true,
    });
    json!({
        "version": "1.0",
        "added_tokens": [start],
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }],
            "pair": [],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } },
        },
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "<s>": 0, "b": 1, "c": 2, "d": 3, "e": 4 } },
    })
}

fn with_tokenizer(tokenizer: &Value) -> Folder {
    let folder = language_model(5);
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write("text", "b c d e ".repeat(9));
    folder
}

#[test]
fn a_prompt_has_one_start_token_and_is_never_cut() {
    let folder = with_tokenizer(&tokenizer());
    // One whose output depends on every token that it has read.
    let sizes = json!({
        "model_type": "llama", "vocab_size": 5, "hidden_size": 16, "intermediate_size": 4,
        "num_hidden_layers": 1, "num_attention_heads": 4, "initializer_range": 0.4,
    });
    folder.write("config.json", sizes.to_string());
    folder.feed("config.toml").expect(0, &[]);
    let output = |prompt: &str| {
        folder.write("input", format!("{prompt}\n"));
        folder.feed("predict run --json --temperature 1 --length 60").json()["predictions"][0]["output"]
            .take()
    };
    assert_eq!(output("b c"), output("<s> b c"));
    assert_eq!(output(""), output("<s>"));
    assert_ne!(output("b c"), output("<s> <s> b c"));
    folder.write("input", "b c d e ".repeat(3));
    folder.feed("predict run").expect(2, &["has 13 tokens", "--set data.max_length=13"]);
    folder.feed("predict run --length 1 --set data.max_length=13").expect(0, &[]);
}

#[test]
fn a_run_that_was_saved_with_unmarked_rows_resumes_with_them() {
    let train =
        "config.toml --json --resume --set optimizer.kind=sgd --set optimizer.lr=0.1 --set data.batch_size=1";
    let last_loss = |folder: &Folder| {
        let outcome = folder.feed(&format!("{train} --set train.steps=3")).json();
        outcome["losses"].as_array().unwrap().last().unwrap().as_f64().unwrap()
    };
    let mut bare = tokenizer();
    bare["post_processor"].take();
    let unmarked = with_tokenizer(&bare);
    unmarked.write("text", format!("<s> {}", "b c d e ".repeat(9)));

    let folder = with_tokenizer(&tokenizer());
    folder.feed(train).expect(0, &[]);
    let step = "run/step-00000001";
    let read = |name: &str| std::fs::read_to_string(folder.path(&format!("{step}/{name}"))).unwrap();
    let checksum = |text: &str| format!("{:08x} {} ", crc32fast::hash(text.as_bytes()), text.len());
    let state = read("checkpoint.json");
    let mut older: Value = serde_json::from_str(&state).unwrap();
    assert_eq!(older.as_object_mut().unwrap().remove("rows_have_start"), Some(true.into()));
    let checksums = read("checksums.txt").replace(&checksum(&state), &checksum(&older.to_string()));
    folder.write(&format!("{step}/checkpoint.json"), older.to_string());
    folder.write(&format!("{step}/checksums.txt"), checksums);

    let resumed = last_loss(&folder);
    assert_eq!(resumed, last_loss(&unmarked));
    assert_ne!(resumed, last_loss(&with_tokenizer(&tokenizer())));
}

#[test]
fn a_tokenizer_that_fails_or_panics_at_any_stage_exits_2_by_name() {
    let changed = |key: &str, value: Value| {
        let mut tokenizer = tokenizer();
        tokenizer[key] = value;
        with_tokenizer(&tokenizer)
    };
    let mut template = tokenizer()["post_processor"].take();
    template["special_tokens"] = json!({});
    let damages = [
        ("normalizer", json!({ "type": "Precompiled", "precompiled_charsmap": "AAAA" })),
        ("normalizer", json!({ "type": "Precompiled", "precompiled_charsmap": "AAAAAA==" })),
        ("post_processor", template),
        ("model", json!({ "type": "BPE", "vocab": { "b": 0, "c": 1 }, "merges": ["b c"] })),
        ("model", json!({ "type": "WordLevel", "unk_token": "?", "vocab": { "b": 1 } })),
        ("model", json!({ "type": "WordLevel", "unk_token": "b", "vocab": { "b": 77 } })),
    ];
    for (key, value) in damages {
        let outcome = changed(key, value).feed("config.toml").expect(2, &["tokenizer.json"]);
        assert!(!outcome.stderr.contains("panicked") && !outcome.stderr.contains("bug"), "{outcome:#?}");
    }

    let folder = changed("decoder", json!({ "type": "Strip", "content": "b", "start": 0, "stop": 9 }));
    folder.feed("config.toml").expect(0, &[]);
    let outcome = folder.feed("predict run b --json").expect(2, &["tokenizer.json", "cannot decode"]);
    let printed: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert!(printed["error"].as_str().unwrap().contains("cannot decode"));
}

#[test]
fn prompts_are_utf8_unless_a_mark_or_this_command_names_their_encoding() {
    let folder = Folder::with_config(CHAR_RNN);
    folder.write("text", b"\xf7\xe0\xe9 tea");
    folder.feed("config.toml --set data.encoding=cp1251").expect(0, &[]);
    let utf16: Vec<u8> = "\u{feff}чай\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases: [(&[u8], &str); 4] = [
        ("чай\n".as_bytes(), ""),
        (b"", "чай"),
        (&utf16, ""),
        (b"\xf7\xe0\xe9\n", "--set data.encoding=cp1251"),
    ];
    for (input, flags) in cases {
        folder.write("input", input);
        assert_eq!(folder.feed(&format!("predict run --length 0 {flags}")).expect(0, &[]).stdout, "чай\n");
    }

    folder.write("input", b"tea\n\xf7\xe0\xe9\n");
    let refusal = folder.feed("predict run --length 0").expect(2, &["standard input:2:", "data.encoding"]);
    assert_eq!(refusal.stdout, "tea\n");
    let refusal =
        folder.command_on_cpu("predict run").arg(OsStr::from_bytes(b"\xf7\xe0\xe9")).output().unwrap();
    assert_eq!(refusal.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("data.encoding"));
}

#[test]
fn a_source_is_translated_whole_or_refused_after_those_before_it() {
    let folder = translator();
    folder.feed("config.toml").expect(0, &[]);
    folder.write("input", "a b\na b a b a\n");
    let refusal = folder.feed("predict run").expect(2, &["`a b a b a` has 5 tokens"]);
    assert_eq!(refusal.stdout.lines().count(), 1);
    assert_eq!(folder.feed("predict run --set data.max_length=5").expect(0, &[]).stdout.lines().count(), 2);
    folder.feed("predict run few.tsv").expect(2, &["`few.tsv` is a file", "standard input"]);
}

#[test]
fn no_control_character_of_a_file_or_a_name_is_printed() {
    const ODD: &str = "\u{1b}\u{7}\u{7f}\u{9b}\u{202e}";
    let folder = Folder::with_config(CHAR_RNN);
    folder.write("text", ODD.repeat(4));
    let commands = [
        format!("config.toml --set checkpoint.dir={ODD}"),
        format!("inspect {ODD}"),
        format!("eval {ODD}"),
        format!("predict {ODD} {ODD} --length 9"),
        format!("predict {ODD} {ODD} --length 9 --json"),
    ];
    let outcomes = commands.map(|command| folder.feed(&command));
    for outcome in &outcomes {
        let printed = format!("{}{}", outcome.stdout, outcome.stderr);
        assert!(printed.contains("202e") && !printed.contains(|c| ODD.contains(c)), "{outcome:#?}");
    }
    assert_eq!(outcomes[4].json()["predictions"][0]["input"], ODD);
}

#[test]
fn an_accuracy_of_tokens_is_called_that() {
    let folder = translator();
    let train = folder.feed("config.toml --set train.steps=2 --set train.validate_every=1");
    assert!(train.stderr.contains("per-token accuracy"), "{train:#?}");
    for outcome in [train, folder.feed("eval run"), folder.feed("inspect run")] {
        let all = outcome.stdout.matches("accuracy").count();
        assert!(all > 0 && outcome.stdout.matches("per-token accuracy").count() == all, "{outcome:#?}");
    }
    assert_eq!(folder.feed("eval run --json").json()["accuracy_per"], "token");
}
