//! Refuses a row of which the template drops something, since the model would learn what the row does not say.

use serde_json::Value;

use super::answers::Turn;
use super::conversation::{Conversation, Message};
use super::tags::{Part, Tag};

/// Each search reads a whole turn, so their number is bounded.
const MOST_SEARCHES: usize = 16;

fn refusal(what: &str) -> String {
    format!(
        "the chat template drops {what}; name a template that prints it in model.chat_template, or take it out of the row"
    )
}

/// Checks the messages, whose texts have these `tags`. The assistant's `turns` lie in `text`.
pub(super) fn check_messages(
    conversation: &Conversation,
    tags: &[Tag],
    text: &str,
    turns: &[Turn],
) -> Result<(), String> {
    let messages = &conversation.messages;
    let last_question = messages.iter().rposition(|message| message.role() == "user").unwrap_or(0);
    let of = |index: usize, what: &str| refusal(&format!("{what} of message {}", index + 1));
    for tag in tags.iter().filter(|tag| tag.place.is_none()) {
        let message = &messages[tag.message];
        let what = match tag.part {
            Part::ContentStart if message.role() == "assistant" && message.content().contains("</think>") => {
                "the thought"
            }
            Part::Thought => "the thought",
            Part::ContentStart | Part::ContentEnd => &format!("the {}'s `content`", message.role()),
            Part::Speaker => "the `name`",
            Part::Argument => "the `tool_calls`",
            // A template may look the name up, and print it from elsewhere.
            Part::Callee => continue,
        };
        // A model that reasons is never shown its thoughts on earlier questions.
        if what != "the thought" || tag.message > last_question {
            return Err(of(tag.message, what));
        }
    }

    let mut written = vec![String::new(); messages.len()];
    for turn in turns {
        written[turn.message] += &text[turn.text.start..turn.unmarked_until.unwrap_or(turn.text.end)];
    }
    for (index, (message, written)) in messages.iter().zip(&written).enumerate() {
        // These have no tags.
        let untagged = message.functions().flat_map(|function| {
            let arguments = function["arguments"].as_object().into_iter().flatten();
            let numbers = arguments.filter(|(_, value)| value.is_i64()).map(|(_, value)| value.to_string());
            numbers.chain(function["name"].as_str().filter(|name| name.is_ascii()).map(String::from))
        });
        if message.role() == "assistant" && !untagged.take(MOST_SEARCHES).all(|part| written.contains(&part))
        {
            return Err(of(index, "the `tool_calls`"));
        }
    }
    Ok(())
}

/// Checks what is given beside the messages, in a conversation that renders as `rendered`.
pub(super) fn check_variables(
    conversation: &Conversation,
    rendered: &str,
    render: &mut dyn FnMut(&Conversation) -> Result<String, String>,
) -> Result<(), String> {
    let system =
        conversation.messages.first().filter(|first| first.role() == "system").map_or("", Message::content);
    // Some data sets describe their tools in the system prompt, and list them as well.
    let is_described = |tool: &Value| {
        tool["function"]["name"].as_str().or(tool["name"].as_str()).is_some_and(|name| system.contains(name))
    };
    for name in ["tools", "documents"] {
        let given = conversation.variables.get(name).and_then(Value::as_array);
        if given.is_some_and(|all| !all.iter().take(MOST_SEARCHES).all(is_described)) {
            let mut without = conversation.clone();
            without.variables.remove(name);
            if render(&without).is_ok_and(|text| text == rendered) {
                return Err(refusal(&format!("`{name}`")));
            }
        }
    }
    Ok(())
}
