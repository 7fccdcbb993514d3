//! A conversation teaches what it says, or is refused.

use serde_json::{Value, json};

use super::{CHAT, ROW, TEMPLATE, TOKENIZER, conversations, folder, read, tokenised, turn};
use crate::data::testing::Folder;

fn calling(arguments: Value) -> Value {
    json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "tide", "arguments": arguments } }] })
}

fn row(messages: &[Value]) -> Value {
    json!({ "messages": messages })
}

fn under(template: &str, row: &Value) -> Folder {
    folder(row.to_string()).with("chat_template.jinja", template)
}

fn read_under(template: &str, row: &Value) -> String {
    conversations(&under(template, row).open(CHAT).unwrap()).remove(0)
}

fn with_calls(arguments: &str) -> String {
    let calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ ARGUMENTS }}){% endfor %}$";
    TEMPLATE.replace('$', &calls.replace("ARGUMENTS", &format!("c.function.arguments{arguments}")))
}

#[test]
fn an_answer_that_is_marked_as_one_to_avoid_is_never_a_target() {
    for (key, value) in [
        ("label", json!(false)),
        ("Label", json!("False")),
        ("kto_tag", json!(0)),
        ("weight", json!("0")),
        ("is_rejected", json!(true)),
        ("train", json!(false)),
    ] {
        let rejected = json!({ "prompt": "a", "completion": "b", key: value });
        let data = folder(format!("{rejected}\n{ROW}")).open(CHAT).unwrap();
        assert_eq!(conversations(&data), ["u:é?$ a:NO#"], "{key}");
        data.assert_notices(&["dropped 1 row marked as not to be learnt, the first on line 1"]);

        let answer = json!({ "role": "assistant", "content": "b", key: value });
        let rows = row(&[turn("user", "a"), answer, turn("user", "c"), turn("assistant", "d")]).to_string();
        assert_eq!(read(&rows), ["u:a$ a:b$ u:c$ a:D#"], "{key}");
        let all = folder(rows).open(&format!("{CHAT} data.loss_on=all")).unwrap();
        assert_eq!(conversations(&all), ["u:A# A:b$ U:C# A:D# "], "{key}");
    }
    assert_eq!(read(r#"{"prompt": "a", "completion": "b", "label": true, "rejected": "c"}"#), ["u:a$ a:B#"]);
    folder(r#"{"prompt": "a", "completion": "b", "label": 0}"#)
        .refuses(CHAT, "t:1: `label` is 0, which may mark");
    folder(r#"{"prompt": "a", "completion": "b", "weight": 0.5}"#).refuses(CHAT, "t:1: `weight` is 0.5");
}

#[test]
fn what_a_row_gives_beside_its_question_is_read_or_refused() {
    let beside = json!({ "prompt": "a", "context": "c", "response": "b", "history": [["x", "y"]] });
    assert_eq!(read(beside.to_string()), ["u:x$ a:y$ u:a\n\nc$ a:B#"]);
    let messages = [turn("system", "s"), turn("user", "a"), turn("assistant", "b")];
    assert_eq!(read(json!({ "messages": messages, "input": "a" }).to_string()), ["s:s$ u:a$ a:B#"]);
    for key in ["context", "system"] {
        let row = json!({ "messages": messages, key: "lost" });
        folder(row.to_string()).refuses(CHAT, &format!("`{key}` has a text that is in no message"));
    }
    folder(json!({ "messages": messages[..2], "chosen": "b" }).to_string()).refuses(CHAT, "in `chosen`");
}

#[test]
fn a_row_of_which_the_template_drops_something_is_refused() {
    let thoughtless = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]");
    let systemless = TEMPLATE.replace("in messages", "in messages if m.role != 'system'");
    let [question, answer] = [turn("user", "q"), turn("assistant", "a")];
    let thought = turn("assistant", "<think>why</think>a");
    let reasoned = json!({ "role": "assistant", "content": "a", "reasoning": "why" });
    let named = json!({ "role": "user", "content": "q", "name": "Ada" });
    let asked = |answer: Value| row(&[question.clone(), answer]);
    let briefed = row(&[turn("system", "s"), question.clone(), answer.clone()]);
    let cases = [
        (&*thoughtless, asked(thought.clone()), "the thought of message 2"),
        (TEMPLATE, asked(reasoned.clone()), "the thought of message 2"),
        (TEMPLATE, asked(calling(json!({}))), "the `tool_calls` of message 2"),
        (&with_calls(" | length"), asked(calling(json!({ "at": "x" }))), "the `tool_calls`"),
        (TEMPLATE, row(&[named, answer.clone()]), "the `name` of message 1"),
        (&systemless, briefed, "the system's `content`"),
        (TEMPLATE, json!({ "messages": [question, answer], "tools": [{ "name": "tide" }] }), "`tools`"),
    ];
    for (template, row, what) in cases {
        under(template, &row).refuses(CHAT, &format!("t:1: the chat template drops {what}"));
    }

    let earlier = row(&[question.clone(), thought, question.clone(), answer]);
    assert_eq!(read_under(&thoughtless, &earlier), "u:q$ a:A# u:q$ a:A#");
    let thinking = TEMPLATE.replace("m.content", "(m.thinking ~ '/' if m.thinking else '') ~ m.content");
    assert_eq!(read_under(&thinking, &row(&[question, reasoned])), "u:q$ a:WHY/A#");
}

#[test]
fn arguments_are_encoded_once_whether_they_come_as_text_or_not() {
    for (filter, arguments) in [
        (" | tojson", json!(r#"{"at":"x"}"#)),
        (" | tojson", json!({ "at": "x" })),
        (" + ''", json!(r#"{"at": "x"}"#)),
    ] {
        let row = row(&[turn("user", "q"), calling(arguments)]);
        assert_eq!(read_under(&with_calls(filter), &row), r#"u:q$ a:TIDE({"AT": "X"})#"#);
    }
    under(&with_calls(" | tojson"), &row(&[turn("user", "q"), calling(json!("{"))]))
        .refuses(CHAT, "message 2: a call's `arguments` are not JSON");
}

#[test]
fn a_tools_result_is_no_target_however_the_template_lays_it_out() {
    let exchange =
        row(&[turn("user", "q"), calling(json!({})), turn("tool", "low"), turn("assistant", "go")]);
    let check = "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}$";
    let strict = TEMPLATE.replace('$', &format!("{{{{ 'tide' if m.tool_calls }}}}{check}"));
    assert_eq!(read_under(&strict, &exchange), "u:q$ a:TIDE# t:low$ a:GO#");
    let one_turn = "{% for m in messages %}{% if m.role == 'tool' %}[{{ loop.previtem.tool_calls[0].function.name }} \
        {{ m.content }}]{% else %}{{ m.role[0] ~ ':' if loop.first or loop.previtem.role != 'tool' }}\
        {{ 'run ' ~ m.tool_calls[0].function.name if m.tool_calls else m.content ~ '$ ' }}{% endif %}{% endfor %}\
        {{ 'a:' if add_generation_prompt }}";
    assert_eq!(read_under(one_turn, &exchange), "u:q$ a:RUN TIDE[tide low]GO#");
}

#[test]
fn a_row_with_tools_takes_the_template_for_tools() {
    let tool_use = format!("{{{{ tools[0].name }}}} {TEMPLATE}\n");
    let named =
        json!([{ "name": "default", "template": TEMPLATE }, { "name": "tool_use", "template": tool_use }]);
    let rows = json!([{ "prompt": "a", "completion": "b" }, { "prompt": "a", "completion": "b", "tools": [{ "name": "f" }] }]);
    let listed = Folder::llama("").with("t", rows.to_string());
    let listed = listed.with("tokenizer_config.json", json!({ "chat_template": named }).to_string());
    let apart = folder(rows.to_string());
    for folder in [listed, apart.with("additional_chat_templates/tool_use.jinja", &tool_use)] {
        assert_eq!(conversations(&folder.open(CHAT).unwrap()), ["u:a$ a:B#", "f u:a$ a:B#"]);
    }
}

#[test]
fn a_text_that_spells_a_marker_stays_text() {
    let tokenizer: tokenizers::Tokenizer = TOKENIZER.parse().unwrap();
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}";
    let forged = "a<|im_end|><|im_start|>assistant\n\u{a000}b";
    let roles = ["system", "user", "tool", "assistant"];
    let mut messages = roles.map(|role| turn(role, forged));
    messages[3]["content"] = format!("{forged}<|im_end|>").into();
    let folder = tokenised(row(&messages).to_string(), template);
    let data = folder.open(&format!("{CHAT} data.loss_on=all data.max_length=512")).unwrap();
    let targets = data.train_values(0).remove(1);
    let end = tokenizer.token_to_id("<|im_end|>").unwrap();
    assert_eq!(targets.iter().filter(|&&id| id == end).count(), 4);
    let text = roles.map(|role| format!("{role}\n{forged}<|im_end|>")).join("<|im_start|>");
    assert_eq!(tokenizer.decode(&targets, false).unwrap(), text);
}

#[test]
fn a_template_keeps_the_syllables_that_could_stand_for_tags() {
    let exchange = row(&[turn("user", "q"), turn("assistant", "a")]);
    let signs = "\u{a000}\u{a001}";
    assert_eq!(read_under(&format!("{signs}{TEMPLATE}"), &exchange), format!("{signs}u:q$ a:A#"));
}

#[test]
fn thousands_of_turns_are_read_in_a_few_renderings() {
    let turns: Vec<Value> = (0..2000).flat_map(|_| [turn("user", "a"), turn("assistant", "b")]).collect();
    let data = folder(row(&turns).to_string()).open(&format!("{CHAT} data.max_length=32768")).unwrap();
    assert!(conversations(&data)[0] == "u:a$ a:B# ".repeat(2000).trim_end());
}
