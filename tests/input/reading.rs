//! Prompts, tokenizers and names are read as they were meant, and what is guessed is said.

use serde_json::{Value, json};

use super::common::Folder;
use super::{CHAR_RNN, language_model, translator};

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
fn a_prompt_has_one_start_token_whether_it_is_marked_empty_or_cut() {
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
    let last_seven = "c d e b c d e";
    assert_eq!(output(&format!("{} {last_seven}", "e ".repeat(9000))), output(last_seven));
    assert_ne!(output("b c"), output("<s> <s> b c"));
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
fn prompts_in_another_encoding_are_read_with_a_notice() {
    let folder = Folder::with_config(CHAR_RNN);
    folder.write("text", "café, чай");
    folder.feed("config.toml").expect(0, &[]);
    let utf16: Vec<u8> = "café\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases: [(&[u8], &str, &str, &str); 3] = [
        (b"caf\xe9\n", "", "windows-1252", "café\n"),
        (b"\xf7\xe0\xe9\n", "--set data.encoding=cp1251", "windows-1251", "чай\n"),
        (&utf16, "", "UTF-16LE", "café\n"),
    ];
    for (input, flags, notice, prompt) in cases {
        folder.write("input", input);
        assert_eq!(
            folder.feed(&format!("predict run --length 0 {flags}")).expect(0, &[notice]).stdout,
            prompt
        );
    }
}

#[test]
fn a_configs_guessed_encoding_is_said() {
    let folder = translator();
    folder.write("config.toml", [b"# caf\xe9\n", super::TRANSLATOR.as_bytes()].concat());
    folder.feed("plan config.toml").expect(0, &["config.toml: it is not UTF-8"]);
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
