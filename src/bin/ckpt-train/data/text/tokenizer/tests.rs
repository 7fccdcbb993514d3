//! The expected tokens are those of Transformers 5's `AutoTokenizer`.

use serde_json::{Value, json};

use super::TokenizerFile;
use crate::config::Pretrained;
use crate::data::testing::Folder;

/// The tokens of `text`, with spaces between, from this `tokenizer.json` and the files beside it.
fn tokens(tokenizer: &Value, files: &[(&str, Value)], text: &str) -> ckpt_train::Result<String> {
    let folder = Folder::llama("").with("tokenizer.json", tokenizer.to_string());
    let folder = files.iter().fold(folder, |folder, (name, json)| folder.with(name, json.to_string()));
    let config = folder.config("model.kind=causal-lm model.config=@config.json data.kind=synthetic");
    let pretrained = Pretrained::of(&config.model)?.unwrap();
    let tokenizer = TokenizerFile::of(&pretrained)?.unwrap().load()?;
    let ids =
        [tokenizer.start.clone(), tokenizer.encode(text, None).unwrap(), tokenizer.end.clone()].concat();
    Ok(ids.iter().map(|&id| tokenizer.inner.id_to_token(id).unwrap()).collect::<Vec<_>>().join(" "))
}

fn with_settings(tokenizer: &Value, settings: Value, text: &str) -> String {
    tokens(tokenizer, &[("tokenizer_config.json", settings)], text).unwrap()
}

fn vocabulary(tokens: &str) -> Value {
    tokens.split(' ').zip(0..).collect()
}

/// As Llama 2's, which puts a space after each special token.
fn sentence_piece() -> Value {
    json!({
        "normalizer": { "type": "Prepend", "prepend": "▁" },
        "model": { "type": "BPE", "vocab": vocabulary("<unk> <s> </s> ▁ a < > b"), "merges": [] },
    })
}

#[test]
fn a_llama_tokenizer_has_its_own_tokens_and_puts_spaces_where_its_settings_say() {
    for (key, value, expected) in [
        ("legacy", false, "▁ a </s> a"),
        ("legacy", true, "▁ a </s> ▁ a"),
        ("add_prefix_space", false, "a </s> a"),
        ("add_bos_token", true, "▁ a </s> a"),
    ] {
        let settings = json!({ "tokenizer_class": "LlamaTokenizerFast", key: value });
        assert_eq!(with_settings(&sentence_piece(), settings, "a</s>a"), expected, "{key}");
    }
}

#[test]
fn a_token_that_only_the_settings_list_is_one_token() {
    let listed = json!({ "added_tokens_decoder": { "8": { "content": "<b>", "special": true } } });
    for file in [
        ("tokenizer_config.json", listed.clone()),
        ("tokenizer_config.json", json!({ "additional_special_tokens": ["<b>"] })),
        ("special_tokens_map.json", json!({ "pad_token": { "content": "<b>" } })),
        ("added_tokens.json", json!({ "<b>": 8 })),
    ] {
        // A token that is not special is shown in its normalised form.
        assert_eq!(tokens(&sentence_piece(), &[file], "<b>").unwrap().trim_start_matches('▁'), "<b>");
    }
    let mut split = listed;
    split["split_special_tokens"] = true.into();
    assert_eq!(with_settings(&sentence_piece(), split, "<b>"), "▁ < b >");
}

#[test]
fn berts_settings_count_over_its_tokenizer_file() {
    let cased = json!({
        "normalizer": { "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": false },
        "model": {
            "type": "WordPiece", "vocab": vocabulary("[UNK] [CLS] [SEP] É é E e"), "unk_token": "[UNK]",
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    });
    for (lowers, strips, token) in
        [(false, None, "É"), (true, None, "e"), (true, Some(false), "é"), (false, Some(true), "E")]
    {
        let settings =
            json!({ "tokenizer_class": "BertTokenizer", "do_lower_case": lowers, "strip_accents": strips });
        assert_eq!(with_settings(&cased, settings, "É"), format!("[CLS] {token} [SEP]"));
    }
}

#[test]
fn a_tokenizer_over_bytes_follows_add_prefix_space_and_refuses_a_pattern_that_it_lacks() {
    let bytes = json!({
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true },
        "model": { "type": "BPE", "vocab": vocabulary("a Ġ"), "merges": [] },
    });
    for (class, expected) in
        [("GPT2Tokenizer", "Ġ a"), ("LlamaTokenizer", "a"), ("PreTrainedTokenizerFast", "a")]
    {
        let settings = json!({ "tokenizer_class": class, "add_prefix_space": true });
        assert_eq!(with_settings(&bytes, settings, "a"), expected);
    }
    let refusal = tokens(&bytes, &[("tokenizer_config.json", json!({ "fix_mistral_regex": true }))], "a");
    let message = refusal.unwrap_err().to_string();
    assert!(message.contains("tokenizer_config.json: `fix_mistral_regex` is not supported"));
}
